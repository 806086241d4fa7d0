#pragma once

#include <c10/core/DispatchKeySet.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

/// The dispatch keys that Heddle borrows, and the set of keys that a thread adds to, or takes from, all its calls.
namespace heddle {

// LibTorch 2.11 to 2.16 registers nothing on these four.
/// Gives the random draws of a dataset, or of a rank that is a thread, a generator of their own.
constexpr c10::DispatchKey kRandomKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
/// Inside `forward`: synchronises batch norm, supplies the default dtype, and reuses autocast's casts.
constexpr c10::DispatchKey kForwardKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;
/// Sharded tensors carry it, and an `OperatorWatch` adds it to its thread.
constexpr c10::DispatchKey kInterceptKey = c10::DispatchKey::DeferredInit;
/// An `OperatorTap` adds it to its thread.
constexpr c10::DispatchKey kTapKey = c10::DispatchKey::Fake;

// A call comes to its keys from the highest to the lowest.
static_assert(c10::DispatchKey::AutocastPrivateUse1 > c10::DispatchKey::AutocastCUDA &&
                  c10::DispatchKey::AutocastCUDA > c10::DispatchKey::AutocastCPU &&
                  c10::DispatchKey::AutocastCPU > c10::DispatchKey::AutogradFunctionality,
              "the checks below take AutocastPrivateUse1 for the highest key of autocast and autograd");
static_assert(kInterceptKey > c10::DispatchKey::AutocastPrivateUse1,
              "a sharded weight must be seen before autocast casts it or autograd saves it");
static_assert(kForwardKey > kInterceptKey,
              "synchronised batch norm must be split into operators before its weights are gathered");
static_assert(kRandomKey > kInterceptKey, "an OperatorWatch must see the generator that a draw really uses");
static_assert(c10::DispatchKey::AutogradFunctionality > c10::DispatchKey::BackendSelect &&
                  c10::DispatchKey::BackendSelect > c10::DispatchKey::Dense,
              "Heddle's CPU kernels must run after autograd and before LibTorch's");
static_assert(c10::DispatchKey::ADInplaceOrView > kTapKey && c10::DispatchKey::Conjugate > kTapKey &&
                  kTapKey > c10::DispatchKey::BackendSelect,
              "a recording must hold what autograd leaves, and factories too");

inline bool thread_has_key(c10::DispatchKey key) { return c10::impl::tls_is_dispatch_key_included(key); }
inline void set_thread_key(c10::DispatchKey key, bool on) { c10::impl::tls_set_dispatch_key_included(key, on); }
/// Adds a key to this thread's calls while it lives.
using ThreadKeyGuard = c10::impl::IncludeDispatchKeyGuard;

using ThreadKeys = c10::impl::LocalDispatchKeySet;
inline ThreadKeys thread_keys() { return c10::impl::tls_local_dispatch_key_set(); }
/// Gives this thread the keys that `thread_keys` returned, while it lives.
using ThreadKeysGuard = c10::impl::ForceDispatchKeyGuard;

/// The keys under which an operator goes straight to its kernel, and so do those that it calls.
ThreadKeys kernel_keys();

/// Turns autocast off on this thread, for all devices, while it lives.
class NoAutocastGuard {
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autocast_dispatch_keyset};
};

/// Whether a call with these keys will come to autocast.
inline bool reaches_autocast(c10::DispatchKeySet keys) { return keys.has_any(c10::autocast_dispatch_keyset); }
inline bool runs_on_cpu(c10::DispatchKeySet keys) { return keys.highestBackendKey() == c10::BackendComponent::CPUBit; }

}  // namespace heddle
