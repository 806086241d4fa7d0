#include "checkpoint_commands.h"

#include <CLI/CLI.hpp>
#include <iomanip>
#include <iostream>

#include "base/lower_case.h"
#include "checkpoint/folder.h"
#include "checkpoint/format/foreign_tensor.h"
#include "checkpoint/verify.h"
#include "checkpoint/weights_reader.h"
#include "checkpoint/weights_writer.h"

namespace {

namespace checkpoint = heddle::checkpoint;
using heddle::concat;

struct Arguments {
  std::string path;
  std::string out;
  std::string entry;
};

std::string size_text(std::uint64_t bytes) {
  if (bytes < 1000) return concat(bytes, " B");
  auto size = static_cast<double>(bytes) / 1000;
  std::string_view units = "kMGTPE";
  while (size >= 1000) {
    size /= 1000;
    units.remove_prefix(1);
  }
  return concat(std::fixed, std::setprecision(1), size, ' ', units[0], 'B');
}

/// Keeps control characters in a file's text from reaching the terminal.
std::string printable(std::string text, std::size_t most) {
  if (text.size() > most) text = text.substr(0, most) + "...";
  std::ranges::replace_if(text, [](unsigned char character) { return character < ' ' || character == 0x7f; }, '?');
  return text;
}

void list_contents(const checkpoint::Contents& contents) {
  std::map<std::string, std::string> rows;
  std::uint64_t bytes = 0;
  for (const auto& [key, tensor] : contents.tensors) {
    if (!is_readable(tensor)) {
      rows[key] = "unreadable: " + tensor.foreign->problem;
      continue;
    }
    rows[key] = concat(tensor.dtype->name, ' ', checkpoint::text_of(tensor.shape), "  ", size_text(tensor.bytes()));
    bytes += tensor.bytes();
  }
  for (const auto& [key, first_key] : contents.aliases) rows[key] = "tied to " + first_key;
  for (const auto& [key, value] : contents.values) {
    rows[key] =
        "= " +
        std::visit([](const auto& plain) { return concat(std::boolalpha, std::setprecision(10), plain); }, value);
  }
  for (const auto& [key, row] : rows)
    std::cout << "  " << std::left << std::setw(56) << printable(key, 200) << ' ' << printable(row, 80) << '\n';
  std::cout << contents.tensors.size() << " tensors, " << size_text(bytes) << '\n';
}

void report_choice(const Arguments& arguments, const checkpoint::OpenedWeights& weights) {
  const auto report = [&](const std::string& text) {
    heddle::notice(printable(concat("In ", arguments.path, ", ", text), 2000));
  };
  if (!weights.choice.empty()) report(weights.choice + ". To choose, pass --entry.");
  if (!weights.left_out.empty()) report(concat("left out what is not a tensor: ", heddle::join(weights.left_out), '.'));
}

int inspect_weights(const Arguments& arguments) {
  checkpoint::OpenedWeights weights = checkpoint::open_weights_file(arguments.path, arguments.entry);
  report_choice(arguments, weights);
  list_contents(weights.source.contents);
  bool has_checksums = false;
  for (const auto& [name, tensor] : weights.source.contents.tensors) {
    try {
      has_checksums |= weights.source.check_crc(tensor);
    } catch (const checkpoint::Damaged& error) {
      std::cout << "  " << printable(error.what(), 2000) << "\nChecksums: FAILED at " << printable(name, 200) << '\n';
      return 1;
    }
  }
  std::cout << "Checksums: " << (has_checksums ? "ok" : "none, as this file has none") << '\n';
  return 0;
}

int inspect(const Arguments& arguments) {
  if (!checkpoint::is_checkpoint(arguments.path)) return inspect_weights(arguments);
  const checkpoint::Manifest manifest = checkpoint::read_manifest(arguments.path);
  const std::time_t time = manifest.saved_at / 1'000'000'000;
  std::cout << "Checkpoint of format " << checkpoint::format_version_of(manifest) << ", saved by "
            << manifest.world_size << " rank(s) at " << std::put_time(std::gmtime(&time), "%F %T UTC") << '\n';
  list_contents(manifest.common);
  int damaged = 0;
  for (const checkpoint::DataFile& file : manifest.files) {
    try {
      checkpoint::verify_file(arguments.path, file);
      std::cout << "  " << printable(file.name, 200) << "  " << size_text(file.bytes) << "  ok\n";
    } catch (const checkpoint::Damaged& error) {
      std::cout << "  " << printable(error.what(), 2000) << '\n';
      ++damaged;
    }
  }
  std::cout << "Checksums: " << (damaged == 0 ? "ok" : concat("FAILED in ", damaged, " file(s)")) << '\n';
  return damaged == 0 ? 0 : 1;
}

void require_exportable(const Arguments& arguments, const std::string& name, const checkpoint::StoredTensor& tensor) {
  const auto refuse = [&](const std::string& problem) {
    throw heddle::CheckpointError(concat("Cannot export \"", name, "\" from ", arguments.path, ": ", problem, '.'));
  };
  if (!is_readable(tensor)) refuse(tensor.foreign->problem);
  if (is_written_as_pairs(*tensor.dtype) && heddle::in_lower_case(arguments.out).ends_with(".safetensors")) {
    refuse("safetensors has no complex128. Export to a .pt file");
  }
}

int export_weights(const Arguments& arguments) {
  const std::filesystem::path out = checkpoint::resolved(arguments.out);
  if (std::filesystem::exists(out))
    throw heddle::CheckpointError(concat(arguments.out, " exists. Remove it, or choose another name."));
  heddle::Group alone;
  checkpoint::OpenedWeights weights =
      checkpoint::is_checkpoint(arguments.path)
          ? open_weights_in(arguments.path, checkpoint::verified_manifest(alone, arguments.path, {"verify"}),
                            arguments.entry)
          : checkpoint::open_weights_file(arguments.path, arguments.entry);
  report_choice(arguments, weights);
  checkpoint::Source& source = weights.source;
  std::vector<checkpoint::TensorHeading> headings;
  headings.reserve(source.contents.tensors.size());
  for (const auto& [name, tensor] : source.contents.tensors) {
    require_exportable(arguments, name, tensor);
    headings.push_back({name, tensor.dtype, tensor.shape});
  }
  checkpoint::sort_for_writing(headings);
  checkpoint::write_weights(out, headings, [&](std::size_t index) {
    return source.read_whole(source.contents.tensors.at(headings[index].name));
  });
  std::cout << "Wrote " << headings.size() << " tensors, " << size_text(std::filesystem::file_size(out)) << ", to "
            << arguments.out << '\n';
  return 0;
}

CLI::App& add_command(CLI::App& app, const std::string& name, const std::string& help, int (*run)(const Arguments&),
                      const std::shared_ptr<Arguments>& arguments) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("PATH", arguments->path, "A checkpoint, a file of weights, or a Hugging Face folder")->required();
  command.add_option("--entry", arguments->entry, "Which model, if there are several");
  command.callback([name, run, arguments] {
    int status = 1;
    try {
      status = run(*arguments);
    } catch (const std::exception& error) {
      std::cerr << "heddle " << name << ": " << printable(error.what(), 2000) << '\n';
    }
    if (status != 0) throw CLI::RuntimeError(status);
  });
  return command;
}

}  // namespace

void add_checkpoint_commands(CLI::App& app) {
  const auto arguments = std::make_shared<Arguments>();
  add_command(app, "inspect", "List what a checkpoint holds, and verify its checksums", inspect, arguments);
  add_command(app, "export", "Write a checkpoint's model to one file that Python reads", export_weights, arguments)
      .add_option("OUT", arguments->out, "A new .safetensors or .pt file")
      ->required();
}
