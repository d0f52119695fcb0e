#ifndef SHARD8_FSDP_LIBTORCH_DRIVER_H_
#define SHARD8_FSDP_LIBTORCH_DRIVER_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/functional/function_ref.h"
#include "fsdp/libtorch/cursor.h"
#include "fsdp/libtorch/inventory.h"
#include "fsdp/libtorch/loan.h"
#include "fsdp/libtorch/tap.h"
#include "fsdp/shard_manager.h"

namespace shard8::fsdp::libtorch::internal {

// Turns the calls of units and the arrivals of gradients into the passes of a `ShardManager`.
// libtorch runs the nodes of a CPU graph on the thread that asks for the backward pass, so all of
// this stays on the rank's thread.
class Driver {
 public:
  // Takes the data of the inventory's parameters away.
  Driver(ShardManager& shards, Stream& stream, const Inventory& inventory);

  Stream& stream() const { return stream_; }
  bool in_pass() const { return cursor_.has_value(); }
  const std::string& NameOf(int unit) const { return units_[unit].spec.name; }

  at::Tensor Forward(Step& step, MicrobatchId microbatch, absl::FunctionRef<at::Tensor()> body);
  at::Tensor Evaluate(absl::FunctionRef<at::Tensor()> body);
  void Backward(Step& step, const at::Tensor& loss, bool retain_graph);

  // Forgets all forward passes, and closes what an exception left open.
  void Reset();

  // For a `UnitCall`. The tags are none if the call records no gradients.
  void Enter(int unit);
  void Leave(int unit);
  std::optional<Tag> TagInput(int unit);
  std::optional<Tag> TagOutput(int unit) const;
  bool IsParameterView(int unit, const at::Tensor& tensor) const;
  void CheckParameters(int unit) const;

  // For a tap.
  void Arrive(const Tape& tape, const Tag& tag, const at::Tensor& gradient);

  // Throws unless the unit is running, forward or backward.
  const Pass& PassWithFp8Weight(int unit, int param);

 private:
  struct Param {
    at::Tensor tensor;  // The module's.
    Loan loan;
    int64_t version = 0;
    NodePtr tap;
  };

  struct UnitState {
    UnitSpec spec;
    std::vector<Param> params;
    std::vector<int> borrowed;
    std::vector<NodePtr> borrowed_taps;
    bool lent = false;
  };

  bool IsRoot(int unit) const { return has_root_ && unit == 0; }
  bool Recording() const;
  at::Tensor RunForward(std::function<Pass(int)> open, absl::FunctionRef<at::Tensor()> body);
  void BeginCall(int unit, const Pass& pass);
  Pass OpenBackward(Step& step, int unit);
  void Lend(int unit, const Pass& pass);
  void Withdraw(int unit);
  void CheckNoStrayGradients() const;

  ShardManager& shards_;
  Stream& stream_;
  const bool has_root_;
  std::vector<UnitState> units_;
  Cursor::Route forward_route_;
  Cursor::Route backward_route_;

  std::map<MicrobatchId, std::shared_ptr<Tape>> waiting_;  // For their backward passes.
  std::shared_ptr<Tape> tape_;                             // Of the running pass, if it trains.
  std::optional<Cursor> cursor_;
  bool backward_ = false;
  std::optional<int> calling_;
};

}  // namespace shard8::fsdp::libtorch::internal

#endif  // SHARD8_FSDP_LIBTORCH_DRIVER_H_
