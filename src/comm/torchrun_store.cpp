#include "comm/torchrun_store.h"

#include <heddle/error.h>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/exception_text.h"
#include "base/text.h"
#include "os/environment.h"

namespace heddle {

PortExchange exchange_through_torchrun(const Cluster& cluster, std::chrono::seconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = cluster.port;
  options.waitWorkers = false;
  options.timeout = timeout;
  c10::intrusive_ptr<c10d::Store> store;
  try {
    store = c10::make_intrusive<c10d::TCPStore>(cluster.address, options);
  } catch (...) {
    throw CommunicationError(concat("[launch] rank ", cluster.rank, " cannot reach torchrun's store at ",
                                    cluster.address, ":", cluster.port, ": ", text_of(std::current_exception())));
  }
  // The store outlives a restart, and agents do not agree on how many there were, so the key cannot tell attempts
  // apart. An old port does no harm: nothing answers there, and it is looked up again.
  const std::string key = "heddle/" + cluster.job_id + "/port";
  return {
      .publish = [store, key](int port) { store->set(key, std::to_string(port)); },
      .look_up = [store, key] { return store->check({key}) ? parse_integer(store->get_to_str(key)) : std::nullopt; }};
}

}  // namespace heddle
