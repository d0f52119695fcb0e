#include "io/consensus.h"

#include <algorithm>
#include <string>

#include "absl/status/status_macros.h"
#include "device/within.h"

namespace shard8::io {
namespace {

constexpr int64_t kWords = Consensus::kDeviceBytes / SizeOf(DType::kU64);

}  // namespace

absl::StatusOr<Consensus> Consensus::Create(comm::Communicator& ranks) {
  Consensus consensus(ranks);
  Device& device = ranks.device();
  ABSL_ASSIGN_OR_RETURN(consensus.on_device_,
                        device.Allocate(DType::kU64, kWords, Purpose::kWorkspace));
  ABSL_ASSIGN_OR_RETURN(consensus.on_host_, device.AllocateHost(DType::kU64, kWords));
  return consensus;
}

absl::Status Consensus::Largest(Stream& stream, absl::Span<uint64_t> values) {
  for (size_t done = 0; done < values.size(); done += kWords) {
    const absl::Span<uint64_t> part = values.subspan(done, kWords);
    const View host = on_host_.view().First(std::ssize(part));
    const View device = on_device_.view().First(host.count);
    std::ranges::copy(part, host.as<uint64_t>());
    ABSL_RETURN_IF_ERROR(stream.Copy(host, device));
    ABSL_ASSIGN_OR_RETURN(
        comm::Future largest,
        ranks_->AllReduceInPlace(stream, device, comm::ReduceOp::kMax, "an agreement about files"));
    ABSL_RETURN_IF_ERROR(largest.Wait(stream));
    ABSL_RETURN_IF_ERROR(stream.Copy(device, host));
    ABSL_RETURN_IF_ERROR(ranks_->Await(stream));
    std::copy_n(host.as<uint64_t>(), part.size(), part.begin());
  }
  return absl::OkStatus();
}

absl::Status Consensus::Agree(Stream& stream, const absl::Status& local) {
  const uint64_t priority = ranks_->size() - ranks_->rank().value();
  uint64_t speaker = local.ok() ? 0 : priority;
  ABSL_RETURN_IF_ERROR(Largest(stream, {&speaker, 1}));
  if (speaker == 0) return absl::OkStatus();

  const comm::Rank root(ranks_->size() - static_cast<int>(speaker));
  ABSL_ASSIGN_OR_RETURN(const std::string text,
                        ranks_->BroadcastText(EncodeError(local), root, "an error about files"));
  return DecodeError(text);
}

}  // namespace shard8::io
