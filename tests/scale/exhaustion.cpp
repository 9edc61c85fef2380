// Out of memory or descriptors, a verb fails with the right errno, nothing leaks, and the process goes on.

#include <fcntl.h>

#include <array>
#include <cstdio>
#include <string>
#include <vector>

#include "scale/creations.h"
#include "scale/heap.h"
#include "scale/shortages.h"
#include "support/descriptor.h"
#include "support/process.h"
#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

// What the fabric's processes hold of the adapter's tables.
std::string tables_in_use() {
  FILE* status = popen(SOFTHCA_COMMAND " status | grep -F '['", "re");
  std::array<char, 4096> text{};
  const size_t length = fread(text.data(), 1, text.size(), status);
  EXPECT_EQ(pclose(status), 0);
  return {text.data(), length};
}

// In the peer.
std::optional<Stock> stock;

// Destroys what was made, as soon as it is made. Returns 0 or the errno.
int try_creation(const Creation& creation, const auto& shortage) {
  void* object = nullptr;
  int error = 0;
  {
    const auto lack = shortage();
    errno = 0;
    object = creation.create(*stock);
    error = errno;
  }
  if (object == nullptr) return error != 0 ? error : -1;
  EXPECT_EQ(creation.destroy(object), 0);
  return 0;
}

// Makes objects until one is refused, or it has `most`. It takes no memory, and keeps them as long as it lives.
class Hoard {
 public:
  Hoard(const Creation& creation, size_t most) : creation_(creation), first_(count) {
    for (errno = 0; count - first_ < most; ++count) {
      if ((objects.at(count) = creation.create(*stock)) != nullptr) continue;
      error_ = errno != 0 ? errno : -1;
      break;
    }
  }
  Hoard(const Hoard&) = delete;
  Hoard& operator=(const Hoard&) = delete;
  ~Hoard() {
    while (count != first_) EXPECT_EQ(creation_.destroy(objects.at(--count)), 0);
  }

  [[nodiscard]] int error() const { return error_; }

 private:
  static inline std::array<void*, 100'000> objects;
  static inline size_t count = 0;
  const Creation& creation_;
  size_t first_;
  int error_ = 0;
};

// The peer runs short, and afterwards it must hold what it held before, and carry traffic.
class Exhaustion : public testing::Test {
 protected:
  Exhaustion() {
    connect(local_.qp, peer_);
    peer_.run([](Endpoint& end) { stock.emplace(end); });
    tables_ = tables_in_use();
    descriptors_ = count_descriptors();
  }

  void TearDown() override {
    EXPECT_EQ(tables_in_use(), tables_);
    EXPECT_EQ(count_descriptors(), descriptors_);
    peer_.run([] {
      EXPECT_TRUE(matches(stock->pages.bytes(), 1));
      for (const Creation& creation : creations()) EXPECT_EQ(Hoard(creation, 1).error(), 0) << creation.name;
      stock.reset();
    });
    expect_traffic(local_, peer_);
  }

  size_t count_descriptors() {
    return peer_.run([] { return open_descriptors().size(); });
  }

  // What takes queue memory must run out. The rest may, if the heap does.
  void expect_no_memory(auto shortage) {
    peer_.run([shortage] {
      std::vector<int> errors;
      errors.reserve(creations().size());
      {
        const auto lack = shortage();
        const Hoard filler(creation_of("cq"), 40'000);
        // What is left between the CQs could hold more small objects than a hoard does.
        const Hoard finer_filler(creation_of("srq"), 40'000);
        for (const Creation& creation : creations()) {
          errors.push_back(Hoard(creation, creation.takes == Creation::kQueueMemory ? 40'000 : 100).error());
        }
      }
      for (size_t i = 0; i < errors.size(); ++i) {
        const Creation& creation = creations()[i];
        if (errors[i] == 0 && creation.takes != Creation::kQueueMemory) continue;
        EXPECT_EQ(errors[i], ENOMEM) << creation.name;
      }
    });
  }

  Descriptor output_{memfd_create("output", MFD_CLOEXEC), "memfd_create"};
  Peer peer_{Shape{}, {.output = output_.get()}};
  Endpoint local_;

 private:
  std::string tables_;
  size_t descriptors_ = 0;
};

TEST_F(Exhaustion, OfAddressSpace) {
  expect_no_memory([] { return no_address_space(); });
}

TEST_F(Exhaustion, OfFileSize) {
  expect_no_memory([] { return no_file_size(); });
}

TEST_F(Exhaustion, OfMappings) {
  if (max_map_count() > size_t{1} << 20) GTEST_SKIP() << "vm.max_map_count is too large to reach";
  expect_no_memory([] { return NoMappings(); });
}

TEST_F(Exhaustion, OfDescriptors) {
  peer_.run([] {
    for (const Creation& creation : creations()) {
      int free = 0;
      while (const int error = try_creation(creation, [&] { return only_descriptors(free); })) {
        ASSERT_EQ(error, EMFILE) << creation.name << " with " << free;
        ASSERT_LT(++free, 8) << creation.name;
      }
      EXPECT_TRUE(free > 0 || creation.takes != Creation::kDescriptors) << creation.name;
    }
  });
}

// Has each of the verb's allocations fail in turn.
void fail_each_allocation(const Creation& creation) {
  size_t granted = 0;
  while (const int error = try_creation(creation, [&] { return HeapRation(granted); })) {
    ASSERT_EQ(error, ENOMEM) << creation.name << " with " << granted;
    ASSERT_LT(++granted, 300U) << creation.name;
  }
  EXPECT_GT(granted, 0U) << creation.name;
}

TEST_F(Exhaustion, OfTheHeapAtEachAllocation) {
  peer_.run([] {
    // Tables and caches may grow by a few blocks. A leak grows with each sweep.
    constexpr int kSweeps = 16;
    for (const Creation& creation : creations()) {
      ASSERT_NO_FATAL_FAILURE(fail_each_allocation(creation));
      const ptrdiff_t before = heap_blocks();
      for (int sweep = 0; sweep < kSweeps; ++sweep) ASSERT_NO_FATAL_FAILURE(fail_each_allocation(creation));
      EXPECT_LT(heap_blocks() - before, kSweeps) << creation.name;
    }
  });
}

TEST_F(Exhaustion, OfAddressSpaceLeavesACqAsItWas) {
  peer_.run([](Endpoint& end) {
    ibv_cq* cq = end.send_cq.get();
    const int entries = cq->cqe;
    const int most = query_device(end.context.get()).max_cqe;
    end.qp.post({.opcode = IBV_WR_RDMA_WRITE, .id = 7});
    const int error = (no_address_space(), ibv_resize_cq(cq, most));
    EXPECT_EQ(error, ENOMEM);
    EXPECT_EQ(cq->cqe, entries);
    EXPECT_TRUE(completes(cq, 7));
  });
}

// Destroying is how a program gets memory back.
TEST_F(Exhaustion, OfTheHeapLetsObjectsBeDestroyed) {
  peer_.run([] {
    for (const Creation& creation : creations()) {
      for (size_t granted = 0; granted < 8; ++granted) {
        void* object = creation.create(*stock);
        ASSERT_NE(object, nullptr) << creation.name;
        const int error = (HeapRation(granted), creation.destroy(object));
        EXPECT_EQ(error, 0) << creation.name << " with " << granted;
      }
    }
  });
}

TEST(ExhaustionOfTheHeap, DelaysAnEventAndAFlushButLosesNeither) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
  const Descriptor said(ends[0], "pipe2");
  const Descriptor output(ends[1], "pipe2");
  const auto next_line = [&] {
    std::string line;
    for (char byte = 0; byte != '\n' && readable(said.get()) && read(said.get(), &byte, 1) == 1;) line += byte;
    return line;
  };
  Peer owner(Shape{}, {.output = output.get()});
  Endpoint writer;
  connect(writer.qp, owner);
  const Remote beyond = owner.memory() + kMiB;
  const auto starving = owner.start([](Endpoint& end) {
    end.receive({end.memory.sge(0, 8)}, 7);
    const EmptyHeap empty;
    for (bool has_said = write(STDOUT_FILENO, "\n", 1) == 1; has_said && !asked_to_stop();) sched_yield();
  });
  ASSERT_EQ(next_line(), "\n");
  EXPECT_EQ(writer.qp.execute({IBV_WR_RDMA_WRITE, {writer.memory.sge(0, 8)}, beyond}), IBV_WC_REM_ACCESS_ERR);
  EXPECT_NE(next_line().find("malloc has failed"), std::string::npos);
  starving.stop();
  owner.run([](Endpoint& end) {
    EXPECT_TRUE(raises(end.context.get(), IBV_EVENT_QP_ACCESS_ERR, end.qp.get()));
    EXPECT_TRUE(completes(end.recv_cq.get(), 7, IBV_WC_WR_FLUSH_ERR));
  });
}

}  // namespace
}  // namespace softhca::test
