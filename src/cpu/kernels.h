#pragma once

/// Operators that Heddle computes its own way on the CPU, for the shapes where that is faster. Call each once.
namespace heddle {

/// Whether this is an AMD CPU with AVX-512, on which MKL runs kernels of half that width.
bool blas_leaves_avx512_unused();

void reroute_products();
void reroute_convolution();
void reroute_batch_norm();
void reroute_attention();
void reroute_max_pool();

}  // namespace heddle
