// A correct verbs program, for valgrind and the sanitizers to watch: exchange processes|threads [mistake]
// Two ends send, write, read and add into memory that is fresh from malloc, and branch on every byte that arrives.
// `mistake` adds a use after free, to show that the tool is awake.
#include <infiniband/verbs.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>

namespace {

// Whole pages can be adopted and the odd ends cannot, so this length takes two tiers at once.
constexpr uint32_t kLarge = 3 * 4096 + 104;
constexpr uint32_t kSmall = 8;
constexpr int kRounds = 20;

enum Area { kSource, kSmallReceive, kLargeReceive, kWritten, kRead, kFetched, kCounter, kAreas };

template <class T>
T must(T result, const char* what) {
  if (!result) {
    std::fprintf(stderr, "exchange: %s failed\n", what);
    _exit(1);
  }
  return result;
}

ibv_context* open_device() {
  ibv_device** devices = must(ibv_get_device_list(nullptr), "ibv_get_device_list");
  ibv_context* context = must(ibv_open_device(must(devices[0], "finding a device")), "ibv_open_device");
  ibv_free_device_list(devices);
  return context;
}

struct Address {
  uint64_t memory;
  uint32_t rkey;
  uint32_t qp_num;
  uint64_t lid;
};

class End {
 public:
  End(ibv_context* context, int socket)
      : socket_(socket),
        memory_(static_cast<uint8_t*>(must(std::malloc(kAreas * kLarge), "malloc"))),
        pd_(must(ibv_alloc_pd(context), "ibv_alloc_pd")),
        mr_(must(ibv_reg_mr(pd_, memory_, kAreas * kLarge, kAccess), "ibv_reg_mr")),
        channel_(must(ibv_create_comp_channel(context), "ibv_create_comp_channel")),
        send_cq_(must(ibv_create_cq(context, 4, nullptr, channel_, 0), "ibv_create_cq")),
        recv_cq_(must(ibv_create_cq(context, 4, nullptr, channel_, 0), "ibv_create_cq")) {
    ibv_qp_init_attr init{.send_cq = send_cq_, .recv_cq = recv_cq_, .cap = {4, 4, 1, 1}, .qp_type = IBV_QPT_RC};
    qp_ = must(ibv_create_qp(pd_, &init), "ibv_create_qp");
    *reinterpret_cast<uint64_t*>(area(kCounter)) = 0;
    connect();
  }
  End(const End&) = delete;
  End& operator=(const End&) = delete;

  ~End() {
    must(ibv_destroy_qp(qp_) == 0 && ibv_destroy_cq(send_cq_) == 0 && ibv_destroy_cq(recv_cq_) == 0, "destroying");
    must(ibv_destroy_comp_channel(channel_) == 0 && ibv_dereg_mr(mr_) == 0 && ibv_dealloc_pd(pd_) == 0, "destroying");
    std::free(memory_);
  }

  // Only completions order the two ends from here on, so a race detector learns the order from the library or not at
  // all.
  void round(int number) {
    for (uint32_t i = 0; i < kLarge; ++i) area(kSource)[i] = pattern(number, i);
    post_receive(kSmallReceive);
    post_receive(kLargeReceive);
    post_receive(kSmallReceive);

    execute(IBV_WR_SEND, kSource, kSmall);
    complete(recv_cq_);
    check(kSmallReceive, kSmall, number);

    execute(IBV_WR_RDMA_READ, kRead, kLarge, kSource);
    check(kRead, kLarge, number);
    execute(IBV_WR_ATOMIC_FETCH_AND_ADD, kFetched, sizeof(uint64_t), kCounter);
    must(*reinterpret_cast<uint64_t*>(area(kFetched)) == static_cast<uint64_t>(number), "the fetched value");

    execute(IBV_WR_RDMA_WRITE, kSource, kLarge, kWritten);
    execute(IBV_WR_SEND, kSource, kLarge);
    complete(recv_cq_);
    check(kWritten, kLarge, number);
    check(kLargeReceive, kLarge, number);

    execute(IBV_WR_SEND, kSource, 0);
    complete(recv_cq_);
  }

  void meet() const { trade('!'); }

 private:
  static constexpr int kAccess =
      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

  static uint8_t pattern(int round, uint32_t index) { return (index + round) % 251; }
  [[nodiscard]] uint8_t* area(Area which) const { return memory_ + which * kLarge; }

  template <class T>
  T trade(T ours) const {
    T theirs;
    must(write(socket_, &ours, sizeof ours) == sizeof ours, "writing to the peer");
    must(read(socket_, &theirs, sizeof theirs) == sizeof theirs, "reading from the peer");
    return theirs;
  }

  void connect() {
    ibv_port_attr port{};
    must(ibv_query_port(pd_->context, 1, &port) == 0, "ibv_query_port");
    peer_ = trade(Address{reinterpret_cast<uintptr_t>(memory_), mr_->rkey, qp_->qp_num, port.lid});

    ibv_qp_attr attr{.path_mtu = IBV_MTU_1024,
                     .dest_qp_num = peer_.qp_num,
                     .qp_access_flags = kAccess,
                     .ah_attr = {.dlid = static_cast<uint16_t>(peer_.lid), .port_num = 1},
                     .max_rd_atomic = 1,
                     .max_dest_rd_atomic = 1,
                     .min_rnr_timer = 12,
                     .port_num = 1,
                     .timeout = 20,
                     .retry_cnt = 7,
                     .rnr_retry = 7};
    const auto move_to = [&](ibv_qp_state state, int mask) {
      attr.qp_state = state;
      must(ibv_modify_qp(qp_, &attr, IBV_QP_STATE | mask) == 0, "ibv_modify_qp");
    };
    move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    move_to(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                             IBV_QP_MIN_RNR_TIMER);
    move_to(IBV_QPS_RTS,
            IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
    meet();
  }

  void post_receive(Area into) {
    ibv_sge sge{reinterpret_cast<uintptr_t>(area(into)), kLarge, mr_->lkey};
    ibv_recv_wr request{.sg_list = &sge, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    must(ibv_post_recv(qp_, &request, &refused) == 0, "ibv_post_recv");
  }

  void execute(ibv_wr_opcode opcode, Area local, uint32_t length, Area remote = kSource) {
    ibv_sge sge{reinterpret_cast<uintptr_t>(area(local)), length, mr_->lkey};
    ibv_send_wr request{.sg_list = &sge, .num_sge = length != 0, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    const uint64_t target = peer_.memory + remote * uint64_t{kLarge};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
      request.wr.atomic = {.remote_addr = target, .compare_add = 1, .rkey = peer_.rkey};
    } else {
      request.wr.rdma = {.remote_addr = target, .rkey = peer_.rkey};
    }
    ibv_send_wr* refused = nullptr;
    must(ibv_post_send(qp_, &request, &refused) == 0, "ibv_post_send");
    complete(send_cq_);
  }

  void complete(ibv_cq* cq) {
    ibv_wc completion;
    for (;;) {
      must(ibv_req_notify_cq(cq, 0) == 0, "ibv_req_notify_cq");
      if (ibv_poll_cq(cq, 1, &completion) == 1) break;
      ibv_cq* notified = nullptr;
      void* cq_context = nullptr;
      must(ibv_get_cq_event(channel_, &notified, &cq_context) == 0, "ibv_get_cq_event");
      ibv_ack_cq_events(notified, 1);
    }
    must(completion.status == IBV_WC_SUCCESS, ibv_wc_status_str(completion.status));
  }

  void check(Area which, uint32_t length, int round) const {
    for (uint32_t i = 0; i < length; ++i) must(area(which)[i] == pattern(round, i), "comparing the data");
  }

  int socket_;
  uint8_t* memory_;
  ibv_pd* pd_;
  ibv_mr* mr_;
  ibv_comp_channel* channel_;
  ibv_cq* send_cq_;
  ibv_cq* recv_cq_;
  ibv_qp* qp_ = nullptr;
  Address peer_{};
};

void converse(ibv_context* context, int socket) {
  End end(context, socket);
  for (int number = 0; number < kRounds; ++number) end.round(number);
  end.meet();
}

void in_threads(int first, int second) {
  ibv_context* context = open_device();
  std::thread other(converse, context, second);
  converse(context, first);
  other.join();
  must(ibv_close_device(context) == 0, "ibv_close_device");
}

void in_processes(int first, int second) {
  const pid_t child = fork();
  must(child >= 0, "fork");
  close(child == 0 ? first : second);
  ibv_context* context = open_device();
  converse(context, child == 0 ? second : first);
  must(ibv_close_device(context) == 0, "ibv_close_device");
  if (child == 0) std::exit(0);
  int status = 0;
  must(waitpid(child, &status, 0) == child && status == 0, "the other process");
}

void use_after_free() {
  char* volatile block = static_cast<char*>(std::calloc(1, 1));
  std::free(block);
  std::printf("%d\n", *block);  // NOLINT(clang-analyzer-unix.Malloc): the mistake that was asked for
}

}  // namespace

int main(int argc, char** argv) {
  must(argc > 1, "finding `processes` or `threads` among the arguments");
  int sockets[2];
  must(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0, "socketpair");
  (std::string_view(argv[1]) == "threads" ? in_threads : in_processes)(sockets[0], sockets[1]);
  if (argc > 2) use_after_free();
  std::puts("exchanged");
}
