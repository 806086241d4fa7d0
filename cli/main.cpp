// The heddle command.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <limits>
#include <span>
#include <string_view>

#include "checkpoint_commands.h"
#include "doctor_command.h"
#include "launch_flags.h"
#include "run_command.h"

namespace {

constexpr int kUsageError = 2;  // as in shells

// The index of PROGRAM, or the size of `words` if there is none. CLI11 never sees what follows, where it would act on
// words such as "--", "++" and "run".
size_t find_program(std::span<char*> words, const CLI::App& run) {
  if (words.size() < 2 || words[1] != run.get_name()) return words.size();
  for (size_t i = 2; i < words.size(); ++i) {
    const std::string_view word = words[i];
    if (word == "--") return i + 1;
    if (!word.starts_with('-')) return i;
    const CLI::Option* option = run.get_option_no_throw(words[i]);
    if (option != nullptr && option->get_items_expected_min() > 0) ++i;
  }
  return words.size();
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Runs programs that are written with Heddle.", "heddle");
  app.set_version_flag("--version", "heddle " HEDDLE_VERSION);
  app.require_subcommand(1);

  CLI::App& run = *app.add_subcommand("run", "Run a program, overriding the options that it passes to launch()");
  add_launch_flags(run);
  RunSettings settings;
  run.add_option(in_both_spellings("--max-restarts"), settings.max_restarts, "How often to start a failed job again")
      ->check(CLI::Range(0, std::numeric_limits<int>::max() - 1).description(""));
  run.add_option(in_both_spellings("--log-dir"), settings.log_folder,
                 "Also append each rank's output to rank-N.log here");
  run.add_option("PROGRAM", "The program; every word after it is passed to it unchanged")->required();

  CLI::App& doctor =
      *app.add_subcommand("doctor", "Describe this machine and its cluster, time its collectives and test training");
  add_launch_flags(doctor);

  add_checkpoint_commands(app);

  const size_t program = find_program({argv, static_cast<size_t>(argc)}, run);
  try {
    app.parse(std::min(argc, static_cast<int>(program) + 1), argv);
  } catch (const CLI::RuntimeError& error) {
    return error.get_exit_code();
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : kUsageError;
  }
  if (doctor.parsed()) run_doctor();
  return run.parsed() ? run_program(argv + program, settings) : EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << "heddle: " + std::string(error.what()) + "\n";
  return EXIT_FAILURE;
}
