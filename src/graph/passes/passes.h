#pragma once

#include <memory>

#include "device/device_graph.h"
#include "graph/graph.h"

/// Each pass makes a graph faster, and keeps its results within rounding. They need the layouts of all values.
namespace heddle::graph {

/// Runs those that the tunings allow. Graphs that never run at the same time can share `pools`.
void optimise(Graph& graph, DeviceGraphPools& pools);

/// Keeps maps with their channels innermost, from a convolution through the operators that follow it.
void put_channels_last(Graph& graph);
/// Turns sums of thin products, such as a recurrent layer's weight gradient, into a few deep ones.
void stack_sibling_products(Graph& graph);

// These call Heddle's CPU kernels on raw memory, with their set-up done once.
void call_convolutions_directly(Graph& graph);
void call_batch_norms_directly(Graph& graph);
void call_products_directly(Graph& graph);
void call_attention_directly(Graph& graph);
void call_pooling_directly(Graph& graph);
void call_sums_directly(Graph& graph);
void call_losses_directly(Graph& graph);
void call_embeddings_directly(Graph& graph);

/// Runs elementwise operators of one shape as one loop, which stores only what later nodes read.
void fuse_elementwise(Graph& graph);
/// Has kernels write a gradient straight to its bucket, and likewise for any routine that offers memory.
void place_results_for_routines(Graph& graph);
/// Lets kernels write their results over inputs that nothing needs afterwards.
void overwrite_inputs(Graph& graph);
/// Gives the small values that kernels make a place in one block, so that they need no tensors.
void plan_arena(Graph& graph);
/// Replays runs of an accelerator's operators as device graphs.
void use_device_graphs(Graph& graph, DeviceGraphPools& pools);

}  // namespace heddle::graph
