#ifndef SHARD8_COMM_MPI_BLOCK_H_
#define SHARD8_COMM_MPI_BLOCK_H_

#include <mpi.h>

#include <array>
#include <cstdint>

namespace shard8::comm::mpi {

// One MPI element of any number of bytes. It may go while an operation still uses it.
class Block {
 public:
  Block(int64_t bytes, int max_count) {
    if (bytes <= max_count) {
      MPI_Type_contiguous(static_cast<int>(bytes), MPI_BYTE, &type_);
    } else {
      const std::array<int, 2> counts = {static_cast<int>(bytes / max_count),
                                         static_cast<int>(bytes % max_count)};
      const std::array<MPI_Aint, 2> offsets = {0, bytes - counts[1]};
      std::array<MPI_Datatype, 2> parts = {MPI_DATATYPE_NULL, MPI_BYTE};
      MPI_Type_contiguous(max_count, MPI_BYTE, parts.data());
      MPI_Type_create_struct(2, counts.data(), offsets.data(), parts.data(), &type_);
      MPI_Type_free(parts.data());
    }
    MPI_Type_commit(&type_);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { MPI_Type_free(&type_); }

  MPI_Datatype type() const { return type_; }

 private:
  MPI_Datatype type_ = MPI_DATATYPE_NULL;
};

}  // namespace shard8::comm::mpi

#endif  // SHARD8_COMM_MPI_BLOCK_H_
