// The real cuDNN, with no GPU, on the descriptions that training gives it.

#include <dlfcn.h>

#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "models/fused_attention.h"
#include "models/scratch.h"
#include "models/shared_rows.h"
#include "tests/support/files.h"

namespace shard8::testing {
namespace {

using Shape = models::AttentionShape;

absl::StatusOr<int64_t> WorkspaceOnH100(const Shape& shape, bool joined, bool backward,
                                        bool deterministic) {
  // cuDNN's own search for the driver then finds this one.
  Expect(dlopen("tests/cudnn/libcuda.so.1", RTLD_NOW) != nullptr);
  const models::Qkv in =
      QkvRows(shape, joined).AsQkv({.dtype = DType::kBF16}, shape.sequences * shape.length);
  const auto plan = models::cudnn::BuildFor(DescribeAttention(shape, in, backward, deterministic),
                                            90, ReadFile("tests/cudnn/h100.json"));
  if (!plan.ok()) return plan.status();
  return (*plan)->workspace_bytes();
}

TEST_CASE("cuDNN builds an H100's plans, in nearly the workspace that the planner counts") {
  // A 1.5B model, an 8B one with a long sequence, heads of 64, and the comparison at start-up.
  const Shape shape = GENERATE(Shape{16, 1024, 12, 2, 128}, Shape{1, 8192, 32, 8, 128},
                               Shape{8, 1024, 32, 4, 64}, Shape{2, 328, 4, 4, 32});
  const bool joined = GENERATE(false, true);  // As in FP8, and as in BF16.
  CAPTURE(shape.sequences, joined);
  CHECK(Must(WorkspaceOnH100(shape, joined, false, false)) <= CudnnWorkspaceBytes(shape, false));
  for (const bool deterministic : {false, true}) {
    CAPTURE(deterministic);
    const int64_t bytes = Must(WorkspaceOnH100(shape, joined, true, deterministic));
    const int64_t planned = CudnnWorkspaceBytes(shape, deterministic);
    CHECK(bytes <= planned);
    CHECK(bytes > planned - planned / 4);
  }
}

TEST_CASE("cuDNN refuses the sizes that its simulation refuses") {
  ExpectError(WorkspaceOnH100({1, 64, 4, 3, 64}, true, false, false).status(), {"cuDNN: "});
  ExpectError(WorkspaceOnH100({1, 64, 4, 2, 100}, true, false, false).status(), {"cuDNN: "});
  ExpectError(WorkspaceOnH100({1, 1, 4, 2, 64}, true, true, false).status(), {"cuDNN: "});
}

}  // namespace
}  // namespace shard8::testing
