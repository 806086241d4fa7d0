// How far schedulers and loaders have come.

#include <heddle/state.h>

#include "compat/scheduler_fields.h"
#include "data/loader.h"
#include "state/archive.h"

namespace heddle::detail {

void transfer_scheduler(Archive& archive, const std::string& key, torch::optim::LRScheduler& scheduler) {
  transfer(archive, key + "/steps", step_count_of(scheduler));
}

void transfer_scheduler(Archive& archive, const std::string& key, torch::optim::ReduceLROnPlateauScheduler& scheduler) {
  const PlateauFields fields = fields_of(scheduler);
  transfer_state(archive, key,
                 {{"best", fields.best},
                  {"bad_epochs", fields.bad_epochs},
                  {"cooldown_left", fields.cooldown_left},
                  {"last_epoch", fields.last_epoch}});
}

void transfer_loader(Archive& archive, const std::string& key, Loader& loader) {
  const LoaderPosition own = loader.position();
  LoaderPosition saved = own;
  bool whole = true;
  const auto field = [&](const char* name, auto& value) {
    whole = exchange_plain(archive, concat(key, '/', name), value) && whole;
  };
  field("dataset_size", saved.dataset_size);
  field("global_batch", saved.global_batch);
  field("seed", saved.seed);
  field("epochs_begun", saved.epochs_begun);
  field("under_way", saved.under_way);
  field("batches", saved.batches);
  field("samples", saved.samples);
  if (is_saving(archive) ? !saved.sampled_order.empty() : archive.find_tensor(key + "/order") != nullptr) {
    // A copy, because a snapshot keeps views.
    at::Tensor order = at::tensor(std::vector<std::int64_t>(saved.sampled_order.begin(), saved.sampled_order.end()));
    if (exchange_numbers(archive, key + "/order", order) && is_assigning(archive)) {
      saved.sampled_order.assign(order.const_data_ptr<std::int64_t>(),
                                 order.const_data_ptr<std::int64_t>() + order.numel());
    }
  } else {
    saved.sampled_order.clear();
  }
  if (is_saving(archive) || !whole) return;

  // Between epochs a dataset may grow or shrink.
  if (saved.under_way && saved.dataset_size != own.dataset_size) {
    return archive.note_misfit(key, concat("it was saved within an epoch of ", saved.dataset_size,
                                           " samples, and the dataset has ", own.dataset_size));
  }
  if (!is_assigning(archive)) return;
  if (saved.global_batch != own.global_batch) {
    archive.warnings.push_back(concat("\"", key, "\" was saved with a global batch of ", saved.global_batch,
                                      " and now has ", own.global_batch,
                                      ". It goes on with the remaining samples, in other steps."));
  }
  if (saved.under_way && saved.samples > 0 && loader.pads(saved)) {
    archive.warnings.push_back(
        concat("\"", key, "\" has fewer samples left in this epoch than ranks, so it repeats some."));
  }
  if (saved.under_way && !loader.can_find_its_place()) {
    archive.warnings.push_back(concat("\"", key,
                                      "\" reads a stream that cannot be reset, so only its count of batches is "
                                      "restored. Put the stream's own position in the State."));
  }
  loader.seek(std::move(saved));
}

}  // namespace heddle::detail
