#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "base/bounded_json.h"
#include "checkpoint/format/pt2/program.h"

namespace heddle::checkpoint::pt2 {

/// Reads the graphs of one program, whole or in pieces. Call it inside `reading_json`.
class GraphReader {
 public:
  /// Adds to the program's calls, and finds its device.
  explicit GraphReader(Program& program) : program_(program) {}

  /// Adds what `json` has to `graph`.
  void read_graph(const Json& json, Graph& graph);
  Node read_node(const Json& json);
  ValueForm read_tensor_form(const Json& json);
  Argument read_argument(const Json& json);

 private:
  Argument read_item(std::string_view kind, const Json& json);
  std::optional<std::size_t> read_call(std::string_view stack);
  void count_value();

  Program& program_;
  std::map<std::pair<std::optional<std::size_t>, std::string>, std::size_t> calls_;
  std::size_t nodes_ = 0;
  std::size_t values_ = 0;
};

/// The one entry of an object that stands for a union.
const Json::object_t::value_type& choice_in(const Json& json);
/// A name of a module or a tensor, within `kMostNameBytes`.
std::string name_in(const Json& json);

}  // namespace heddle::checkpoint::pt2
