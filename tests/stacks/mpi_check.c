// An MPI program that checks every byte it is given, at sizes from 1 B to 16 MiB.
//
//     mpi_check PART...        the parts are point-to-point, collectives and one-sided
//
// It ends by printing how many bytes ranks got from other ranks. No algorithm can move fewer, so a network that counted
// fewer was not the only one in use.

#include <inttypes.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kLargest = 16 << 20, kWord = sizeof(uint64_t), kIncrements = 10 };

// Both sides of the stacks' thresholds for inline, eager and rendezvous messages, and lengths that fill no whole word.
static const int kSizes[] = {1, 8, 61, 256, 1021, 4096, 8193, 65536, 262147, 1 << 20, kLargest};
enum { kSizeCount = sizeof kSizes / sizeof *kSizes };

static int rank, ranks, left, right;
static uint64_t *outgoing, *incoming;
static uint64_t received;

// Each operation has its own contents, so that what an earlier one left in a buffer never passes.
static uint64_t operation;

static uint64_t word_of(int sender, int index) {
  return ((operation << 40) + ((uint64_t)sender << 32) + index + 1) * 0x9e3779b97f4a7c15U;
}

static uint64_t sum_of_all(int index) {
  uint64_t sum = 0;
  for (int sender = 0; sender < ranks; ++sender) sum += word_of(sender, index);
  return sum;
}

static void require(int holds, const char* what, int size) {
  if (holds) return;
  fprintf(stderr, "rank %d: wrong result of %s, %d bytes\n", rank, what, size);
  MPI_Abort(MPI_COMM_WORLD, 1);
  abort();
}

static void fill(uint64_t* buffer, int sender, int size) {
  for (int index = 0; index * kWord < size; ++index) buffer[index] = word_of(sender, index);
}

// Checks that `buffer` holds what `sender` filled its own with, from word `first` on.
static void expect(const uint64_t* buffer, int sender, int first, int size, const char* what) {
  const int words = size / kWord;
  uint64_t difference = 0;
  for (int index = 0; index < words; ++index) difference |= buffer[index] ^ word_of(sender, first + index);
  const uint64_t last = word_of(sender, first + words);
  require(difference == 0 && memcmp(buffer + words, &last, size % kWord) == 0, what, size);
  if (sender != rank) received += size;
}

static void begin(int size) {
  ++operation;
  fill(outgoing, rank, size);
}

static void point_to_point(int size) {
  // The receive is posted before the message leaves.
  begin(size);
  MPI_Request request;
  MPI_Status status;
  int count = 0;
  MPI_Irecv(incoming, kLargest, MPI_BYTE, left, 0, MPI_COMM_WORLD, &request);
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Ssend(outgoing, size, MPI_BYTE, right, 0, MPI_COMM_WORLD);
  MPI_Wait(&request, &status);
  MPI_Get_count(&status, MPI_BYTE, &count);
  require(count == size, "MPI_Get_count", size);
  expect(incoming, left, 0, size, "MPI_Irecv");

  // The message arrives before its receive is posted.
  begin(size);
  MPI_Isend(outgoing, size, MPI_BYTE, left, 1, MPI_COMM_WORLD, &request);
  MPI_Probe(MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &status);
  require(status.MPI_SOURCE == right, "MPI_Probe", size);
  MPI_Recv(incoming, size, MPI_BYTE, right, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  expect(incoming, right, 0, size, "MPI_Recv");
}

static void collectives(int size) {
  begin(size);
  const int root = (int)(operation % ranks);
  uint64_t* buffer = rank == root ? outgoing : incoming;
  MPI_Bcast(buffer, size, MPI_BYTE, root, MPI_COMM_WORLD);
  expect(buffer, root, 0, size, "MPI_Bcast");

  const int words = (size + kWord - 1) / kWord;
  begin(words * kWord);
  MPI_Allreduce(outgoing, incoming, words, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  for (int index = 0; index < words; ++index) require(incoming[index] == sum_of_all(index), "MPI_Allreduce", size);
  received += size;

  // Here the size is that of all the ranks' shares together.
  const int share = words > ranks ? words / ranks : 1;
  begin(share * ranks * kWord);
  MPI_Alltoall(outgoing, share, MPI_UINT64_T, incoming, share, MPI_UINT64_T, MPI_COMM_WORLD);
  for (int sender = 0; sender < ranks; ++sender) {
    expect(incoming + sender * share, sender, rank * share, share * kWord, "MPI_Alltoall");
  }

  begin(share * kWord);
  MPI_Allgather(outgoing, share, MPI_UINT64_T, incoming, share, MPI_UINT64_T, MPI_COMM_WORLD);
  for (int sender = 0; sender < ranks; ++sender) {
    expect(incoming + sender * share, sender, 0, share * kWord, "MPI_Allgather");
  }
}

static void put_and_get(MPI_Win window, int size) {
  begin(size);
  MPI_Win_fence(0, window);
  MPI_Put(outgoing, size, MPI_BYTE, right, 0, size, MPI_BYTE, window);
  MPI_Win_fence(0, window);
  expect(incoming, left, 0, size, "MPI_Put");

  ++operation;
  fill(incoming, rank, size);
  MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
  MPI_Win_lock(MPI_LOCK_SHARED, right, 0, window);
  MPI_Get(outgoing, size, MPI_BYTE, right, 0, size, MPI_BYTE, window);
  MPI_Win_unlock(right, window);
  expect(outgoing, right, 0, size, "MPI_Get");
  MPI_Barrier(MPI_COMM_WORLD);
}

// All ranks work on the same words of rank 0.
static void atomics(MPI_Win window) {
  enum { kCounter, kOwner, kSums, kSumCount = 64 };
  begin(kSumCount * kWord);
  memset(incoming, 0, (kSums + kSumCount) * sizeof *incoming);
  MPI_Barrier(MPI_COMM_WORLD);

  const uint64_t nobody = 0, one = 1, me = rank + 1;
  uint64_t tickets = 0, before = 0;
  MPI_Win_lock_all(0, window);
  for (int i = 0; i < kIncrements; ++i) {
    MPI_Fetch_and_op(&one, &before, MPI_UINT64_T, 0, kCounter, MPI_SUM, window);
    MPI_Win_flush(0, window);
    tickets += before;
  }
  // Open MPI 4.1's osc/rdma crashes on a rank's swap with itself, also over its own shared memory.
  uint64_t owner = me;
  if (rank != 0) MPI_Compare_and_swap(&me, &nobody, &owner, MPI_UINT64_T, 0, kOwner, window);
  MPI_Accumulate(outgoing, kSumCount, MPI_UINT64_T, 0, kSums, kSumCount, MPI_UINT64_T, MPI_SUM, window);
  MPI_Win_unlock_all(window);

  uint64_t totals[] = {tickets, owner == nobody, owner == nobody ? me : 0};
  MPI_Allreduce(MPI_IN_PLACE, totals, 3, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  if (rank != 0) return;
  const uint64_t count = (uint64_t)ranks * kIncrements;
  MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
  require(incoming[kCounter] == count && totals[0] == count * (count - 1) / 2, "MPI_Fetch_and_op", kWord);
  require(totals[1] == 1 && incoming[kOwner] == totals[2], "MPI_Compare_and_swap", kWord);
  for (int index = 0; index < kSumCount; ++index) {
    require(incoming[kSums + index] == sum_of_all(index), "MPI_Accumulate", kSumCount * kWord);
  }
  MPI_Win_unlock(0, window);
}

static void one_sided(void) {
  // A window that MPI allocated would be shared memory between the ranks of one host.
  MPI_Win window;
  MPI_Win_create(incoming, kLargest, kWord, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  for (int i = 0; i < kSizeCount; ++i) put_and_get(window, kSizes[i]);
  atomics(window);
  MPI_Win_free(&window);
}

static void run(const char* part) {
  if (strcmp(part, "point-to-point") == 0) {
    for (int i = 0; i < kSizeCount; ++i) point_to_point(kSizes[i]);
  } else if (strcmp(part, "collectives") == 0) {
    for (int i = 0; i < kSizeCount; ++i) collectives(kSizes[i]);
  } else if (strcmp(part, "one-sided") == 0) {
    one_sided();
  } else {
    fprintf(stderr, "mpi_check: \"%s\" is not point-to-point, collectives or one-sided\n", part);
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
}

// A call that fails ends the job, which is MPI's default.
int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  left = (rank + ranks - 1) % ranks;
  right = (rank + 1) % ranks;
  outgoing = calloc(1, kLargest);
  incoming = calloc(1, kLargest);
  require(outgoing != NULL && incoming != NULL, "calloc", kLargest);

  for (int i = 1; i < argc; ++i) run(argv[i]);

  uint64_t total = 0;
  MPI_Reduce(&received, &total, 1, MPI_UINT64_T, MPI_SUM, 0, MPI_COMM_WORLD);
  if (rank == 0) printf("%d ranks checked %" PRIu64 " bytes from other ranks\n", ranks, total);
  MPI_Finalize();
  free(outgoing);
  free(incoming);
  return 0;
}
