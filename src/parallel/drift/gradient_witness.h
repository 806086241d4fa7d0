#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/mesh.h"
#include "parallel/drift/digest.h"
#include "parallel/parameter.h"

namespace heddle {

/// Compares the gradients that the first and the last data rank take a step on.
///
/// Under ddp a step is not collective, and a loop that assigns its gradients may make no collective call at all. So
/// neither rank waits: the last posts digests on the job's board, and the first reads them once they are there. The
/// board only grows, so after the first steps only those whose number is a power of two are compared.
class GradientWitness {
 public:
  GradientWitness(const Mesh& mesh, c10::Device device);

  /// `passes` counts the job's backward passes.
  void note_step(std::span<const std::shared_ptr<Parameter>> parameters, std::int64_t passes);
  /// The name of a parameter whose gradients have differed, if the first rank has learnt of one.
  std::optional<std::string> find_difference();
  /// Whether the other rank has yet to post on a step that followed no backward pass.
  [[nodiscard]] bool awaits_assigned_gradients() const;
  [[nodiscard]] int other_rank() const { return data_->members().back(); }

 private:
  struct Counts {
    std::int64_t steps = 0;
    std::int64_t steps_without_backward = 0;
    std::int64_t passes_at_last_step = 0;
  };
  struct Pending {
    std::string key;
    bool follows_backward;
    std::vector<std::string> names = {};
    std::vector<std::int64_t> digests = {};
  };

  void testify(std::span<const std::shared_ptr<Parameter>> parameters, Pending step, Sampling sampling);

  std::shared_ptr<Group> data_;
  c10::Device device_;
  bool takes_part_;
  /// By the number of the first parameter, and how many there are. An optimizer that is built anew counts on.
  std::map<std::pair<std::int64_t, std::size_t>, Counts> counts_;
  std::vector<Pending> pending_;
};

}  // namespace heddle
