#include "graph/passes/passes.h"

#include "cpu/tunings.h"

namespace heddle::graph {

void optimise(Graph& graph, DeviceGraphPools& pools) {
  if (is_in_use(Tuning::kChannelsLast)) put_channels_last(graph);
  if (is_in_use(Tuning::kSiblingProducts)) stack_sibling_products(graph);
  if (is_in_use(Tuning::kDirectKernels)) {
    call_convolutions_directly(graph);  // which leaves some products and sums
    call_batch_norms_directly(graph);
    call_products_directly(graph);
    call_attention_directly(graph);
    call_pooling_directly(graph);
    call_sums_directly(graph);
    call_losses_directly(graph);
    call_embeddings_directly(graph);
  }
  if (is_in_use(Tuning::kFusion)) fuse_elementwise(graph);
  if (is_in_use(Tuning::kIntoBuckets)) place_results_for_routines(graph);
  if (is_in_use(Tuning::kInPlace)) overwrite_inputs(graph);
  if (is_in_use(Tuning::kArena)) plan_arena(graph);
  if (is_in_use(Tuning::kDeviceGraphs)) use_device_graphs(graph, pools);
}

}  // namespace heddle::graph
