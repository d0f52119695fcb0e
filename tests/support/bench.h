#ifndef SHARD8_TESTS_SUPPORT_BENCH_H_
#define SHARD8_TESTS_SUPPORT_BENCH_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "device/device.h"
#include "tests/support/expect.h"

namespace shard8::testing {

// A stream, and device memory that lives as long as this. Tests reach that memory only by copies.
class Bench {
 public:
  // On a device of its own, once for each variant of the back end's kernels.
  Bench();
  explicit Bench(Device& device);

  Device& device() const { return stream_->device(); }
  Stream& stream() const { return *stream_; }

  // Filled with ones in every bit, which is NaN in every float type.
  View New(DType dtype, int64_t count);

  // Values are converted to and from the view's type.
  View Put(const Floats& values, DType dtype = DType::kF32);
  void Set(View view, const Floats& values) const;
  Floats Get(View view) const;

  template <typename T>
  View PutRaw(const std::vector<T>& values, DType dtype) {
    const View view = New(dtype, std::ssize(values));
    Must(stream().Upload(values.data(), view));
    return view;
  }

  template <typename T>
  std::vector<T> GetRaw(View view) const {
    std::vector<T> values(view.bytes() / sizeof(T));
    Must(stream().Download(view, values.data()));
    return values;
  }

 private:
  std::unique_ptr<Device> own_device_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Stream> stream_;
};

// What a test's body has on each rank.
class Rank : public Bench {
 public:
  explicit Rank(comm::Communicator& ranks) : Bench(ranks.device()), ranks_(ranks) {}

  comm::Communicator& ranks() const { return ranks_; }
  int index() const { return ranks_.rank().value(); }
  int size() const { return ranks_.size(); }

  // Waits for an operation on the host, and returns its failure whenever that comes.
  absl::Status Complete(absl::StatusOr<comm::Future> future) const;

  // Stays out of all operations until another rank's failure arrives.
  void AwaitFailure() const;

 private:
  comm::Communicator& ranks_;
};

inline constexpr absl::Duration kLongTimeout = absl::Seconds(60);

// Sleeps until `condition` holds. The test fails if that takes `kLongTimeout`.
void Await(const std::function<bool()>& condition);

// Runs `body` on a thread for each rank. The test fails if any of them throws.
void OnRanks(int count, const std::function<void(Rank&)>& body,
             const comm::Options& options = {.timeout = kLongTimeout});

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_SUPPORT_BENCH_H_
