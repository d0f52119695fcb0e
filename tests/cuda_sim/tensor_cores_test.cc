// The simulated FP8 sums, against results that follow from the model by hand.

#include "catch2/catch_test_macros.hpp"
#include "tests/cuda/bare_product.h"
#include "tests/cuda_sim/sim.h"
#include "tests/support/bench.h"

namespace shard8::testing {
namespace {

// The sum of 64 products: `first` squared, and then 63 times `other`.
float SumOnTensorCores(float first, float other) {
  const Bench bench;
  const BareProduct product(bench.stream(), {.k = 64});
  Floats a(product.a().count, other), b(product.b().count, 1);
  a[0] = b[0] = first;
  bench.Set(product.a(), a);
  bench.Set(product.b(), b);
  REQUIRE(product.Run());
  return bench.Get(product.out())[0];
}

TEST_CASE("Hopper cuts each FP8 product, and each partial sum, to 13 bits below the largest") {
  // 128 squared is 2^14, so it takes a 2 to count beside it.
  CHECK(SumOnTensorCores(128, 2) == 16384 + 63 * 2);
  CHECK(SumOnTensorCores(128, 3.75) == 16384 + 63 * 2);
  CHECK(SumOnTensorCores(128, -1.875) == 16384);
  // Halves count beside 88 squared, but not in a sum above 2^13, which 7744 + 63 * 7.5 is.
  CHECK(SumOnTensorCores(88, 7.5) == 8216);
  sim::SetCapability(10, 0);
  CHECK(SumOnTensorCores(128, 3.75) == 16384 + 63 * 3.75);
}

}  // namespace
}  // namespace shard8::testing
