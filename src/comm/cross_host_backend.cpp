#include "comm/cross_host_backend.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "comm/blocking_backend.h"
#include "comm/combine.h"

namespace heddle {
namespace {

/// Parts up to this size go straight to each host, which takes one crossing of the network. Gloo's rings take one for
/// every host, but spare a link the bursts of all the others at once.
constexpr std::size_t kMostDirectBytes = std::size_t{1} << 20;

int count_ranks(const HostLinks& links) {
  return std::transform_reduce(links.ranks_by_host.begin(), links.ranks_by_host.end(), 0, std::plus(),
                               [](const auto& ranks) { return static_cast<int>(ranks.size()); });
}

/// Gloo is only ever given tensors made here: see `GlooNetwork::run`. Its thread writes to them, so they are made
/// outside any inference mode.
class CrossHostBackend final : public BlockingBackend {
 public:
  CrossHostBackend(HostLinks links, std::optional<c10::ScalarType> wire_dtype)
      : BlockingBackend(links.rank, count_ranks(links)),
        links_(std::move(links)),
        neighbours_(links_.ranks_by_host[links_.own_host]),
        hosts_(std::ssize(links_.ranks_by_host)),
        wire_dtype_(wire_dtype) {
    for (const auto& ranks : links_.ranks_by_host)
      most_per_host_ = std::max<std::int64_t>(most_per_host_, std::ssize(ranks));
  }

  const std::string getBackendName() const override { return "heddle_cross_host"; }  // NOLINT(*-const-return-type)

  WorkPtr broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    const c10::InferenceMode off(false);
    const at::Tensor data = plain_view(tensors.at(0), at::kByte);
    const auto has_root = [&](const auto& ranks) { return std::ranges::binary_search(ranks, options.rootRank); };
    c10d::BroadcastOptions between_hosts;
    between_hosts.rootRank = std::ranges::find_if(links_.ranks_by_host, has_root) - links_.ranks_by_host.begin();
    const bool root_is_here = between_hosts.rootRank == links_.own_host;
    if (root_is_here) share_locally(data, local_index_of(options.rootRank));
    if (links_.network) {
      std::vector<at::Tensor> wire = {root_is_here ? data.clone() : at::empty({data.numel()}, at::kByte)};
      links_.network->run(wire, [&](Backend& gloo, auto& lent) { return gloo.broadcast(lent, between_hosts); });
      if (!root_is_here) data.copy_(wire[0]);
    }
    if (!root_is_here) share_locally(data);
    return finished();
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& /*options*/) override {
    const c10::InferenceMode off(false);
    at::Tensor own = plain_view(input, at::kByte);
    const std::int64_t each = own.numel();
    // Gloo gathers equal parts, so a host with fewer ranks sends padding.
    const bool padded = std::ssize(neighbours_) < most_per_host_;
    at::Tensor sent =
        padded ? at::zeros({most_per_host_ * each}, at::kByte) : at::empty({most_per_host_ * each}, at::kByte);
    at::Tensor of_host = sent.narrow(0, 0, std::ssize(neighbours_) * each);
    if (links_.local) {
      links_.local->_allgather_base(of_host, own);
    } else {
      of_host.copy_(own);
    }
    if (links_.network) {
      const at::Tensor received = gather_between_hosts(sent);
      for (std::int64_t host = 0; host < hosts_; ++host) {
        const std::byte* part = &bytes_of(received)[host * sent.numel()];
        for (const int rank : links_.ranks_by_host[host]) {
          std::memcpy(&bytes_of(output)[rank * each], std::exchange(part, part + each), each);
        }
      }
    }
    share_locally(output);
    return finished();
  }

  WorkPtr allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    const c10::InferenceMode off(false);
    const at::Tensor data = plain_view(tensors.at(0), tensors[0].scalar_type());
    reduce_locally(data, options.reduceOp);
    if (links_.network && data.nbytes() <= hosts_ * kMostDirectBytes) {
      reduce_directly(data, reduction_of(without_mean(options.reduceOp)));
    } else if (links_.network) {
      std::vector<at::Tensor> wire = {data.to(wire_dtype_of(data), /*non_blocking=*/false, /*copy=*/true)};
      c10d::AllreduceOptions between_hosts;
      between_hosts.reduceOp = without_mean(options.reduceOp);
      links_.network->run(wire, [&](Backend& gloo, auto& lent) { return gloo.allreduce(lent, between_hosts); });
      data.copy_(wire[0]);
    }
    share_locally(data);
    return finished();
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    const c10::InferenceMode off(false);
    const auto own = bytes_of(output);
    const at::Tensor by_host = at::empty({size_, output.numel()}, input.scalar_type());
    std::byte* row = bytes_of(by_host).data();
    for (const auto& ranks : links_.ranks_by_host) {
      for (const int rank : ranks) {
        std::memcpy(std::exchange(row, row + own.size()), &bytes_of(input)[rank * own.size()], own.size());
      }
    }
    reduce_locally(by_host, options.reduceOp);
    const at::Tensor of_host = at::empty({std::ssize(neighbours_), output.numel()}, input.scalar_type());
    if (links_.network) reduce_scatter_between_hosts(of_host, by_host, reduction_of(without_mean(options.reduceOp)));
    share_locally(of_host);
    std::memcpy(own.data(), &bytes_of(of_host)[local_index_of(rank_) * own.size()], own.size());
    return finished();
  }

 private:
  static at::Tensor plain_view(const at::Tensor& tensor, c10::ScalarType dtype) {
    const auto bytes = bytes_of(tensor);
    return at::from_blob(bytes.data(), {static_cast<std::int64_t>(bytes.size() / c10::elementSize(dtype))}, dtype);
  }

  static c10d::ReduceOp without_mean(const c10d::ReduceOp& op) {
    return op.op_ == c10d::ReduceOp::AVG ? c10d::ReduceOp(c10d::ReduceOp::SUM) : op;
  }

  [[nodiscard]] std::int64_t local_index_of(std::int64_t rank) const {
    return std::ranges::find(neighbours_, rank) - neighbours_.begin();
  }

  [[nodiscard]] c10::ScalarType wire_dtype_of(const at::Tensor& data) const {
    const bool narrows = wire_dtype_ && data.is_floating_point() && data.element_size() > 2;
    return narrows ? *wire_dtype_ : data.scalar_type();
  }

  /// Of a mean, it leaves the host's first rank with the host's term, so that a 16-bit sum of these cannot overflow.
  void reduce_locally(const at::Tensor& data, const c10d::ReduceOp& op) const {
    if (links_.local) {
      std::vector<at::Tensor> values = {data};
      c10d::AllreduceOptions options;
      options.reduceOp = op;
      links_.local->allreduce(values, options);
    }
    if (links_.network && op.op_ == c10d::ReduceOp::AVG) {
      data.div_(static_cast<double>(size_) / static_cast<double>(neighbours_.size()));
    }
  }

  void share_locally(const at::Tensor& data, std::int64_t source = 0) const {
    if (!links_.local) return;
    std::vector<at::Tensor> values = {data};
    c10d::BroadcastOptions options;
    options.rootRank = source;
    links_.local->broadcast(values, options);
  }

  /// Gives each host its row of `rows`, and returns the row that each has for this one.
  [[nodiscard]] at::Tensor exchange(const at::Tensor& rows) const {
    at::Tensor received = at::empty(rows.sizes(), rows.scalar_type());
    std::vector<std::int64_t> equal_parts;
    links_.network->run({received, rows}, [&](Backend& gloo, auto& lent) {
      return gloo.alltoall_base(lent[0], lent[1], equal_parts, equal_parts);
    });
    return received;
  }

  /// Returns a row for each host.
  [[nodiscard]] at::Tensor gather_between_hosts(const at::Tensor& own) const {
    if (own.nbytes() <= kMostDirectBytes) return exchange(own.expand({hosts_, -1}).contiguous());
    const at::Tensor received = at::empty({hosts_ * own.numel()}, own.scalar_type());
    links_.network->run({received, own},
                        [](Backend& gloo, auto& lent) { return gloo._allgather_base(lent[0], lent[1]); });
    return received.view({hosts_, -1});
  }

  /// Each host combines one part, and sends it to all.
  void reduce_directly(const at::Tensor& data, Reduce op) const {
    const at::Tensor parts = at::zeros({hosts_, (data.numel() + hosts_ - 1) / hosts_}, wire_dtype_of(data));
    parts.view(-1).narrow(0, 0, data.numel()).copy_(data);
    const at::Tensor own = at::empty({parts.size(1)}, data.scalar_type());
    combine_terms(own, exchange(parts), op);
    data.copy_(gather_between_hosts(own.to(parts.scalar_type())).view(-1).narrow(0, 0, data.numel()));
  }

  /// `received` has a term of `result` from each host.
  void combine_terms(const at::Tensor& result, const at::Tensor& received, Reduce op) const {
    const at::Tensor terms = received.to(result.scalar_type());
    std::vector<const std::byte*> sources(hosts_);
    for (std::int64_t host = 0; host < hosts_; ++host) sources[host] = &bytes_of(terms)[host * result.nbytes()];
    combine(sources, bytes_of(result).data(), result.numel(), result.scalar_type(), op);
  }

  /// By all-to-all, as Gloo's own reduce-scatter is an all-reduce, with twice the traffic.
  void reduce_scatter_between_hosts(const at::Tensor& of_host, const at::Tensor& by_host, Reduce op) const {
    at::Tensor sent = by_host.to(wire_dtype_of(by_host));
    at::Tensor received = at::empty({hosts_ * of_host.size(0), of_host.size(1)}, sent.scalar_type());
    std::vector<std::int64_t> rows_received(hosts_, of_host.size(0));
    std::vector<std::int64_t> rows_sent;
    rows_sent.reserve(hosts_);
    for (const auto& ranks : links_.ranks_by_host) rows_sent.push_back(std::ssize(ranks));
    links_.network->run({received, sent}, [&](Backend& gloo, auto& lent) {
      return gloo.alltoall_base(lent[0], lent[1], rows_received, rows_sent);
    });
    combine_terms(of_host, received, op);
  }

  HostLinks links_;
  std::vector<int> neighbours_;
  std::int64_t hosts_;
  std::int64_t most_per_host_ = 0;
  std::optional<c10::ScalarType> wire_dtype_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_cross_host_backend(HostLinks links, std::optional<c10::ScalarType> wire_dtype) {
  return c10::make_intrusive<CrossHostBackend>(std::move(links), wire_dtype);
}

}  // namespace heddle
