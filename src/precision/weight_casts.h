#pragma once

/// Lets autocast cast each weight once in a forward pass, however often it is used. LibTorch's cache would do the same,
/// but it belongs to the process: another thread could clear it in mid-pass, and gradients would then round
/// differently.
namespace heddle {

/// Calls nest, on each thread by itself. Turn LibTorch's cache off, and restore the thread's keys afterwards.
void begin_reusing_weight_casts();
/// Also forgets them.
void end_reusing_weight_casts();

/// Those of the calling thread, and those in LibTorch's cache if the thread's autocast uses that.
void forget_weight_casts();

}  // namespace heddle
