#include "frozen/server.h"

#include <fcntl.h>

#include "support/wait.h"

namespace softhca::test {

Sender::Sender(const Endpoint& end, ibv_qp_type type)
    : qp_(end.pd.get(), {.send_cq = end.send_cq.get(),
                         .recv_cq = type == IBV_QPT_XRC_SEND ? nullptr : end.recv_cq.get(),
                         .cap = {4, 0, 1},
                         .qp_type = type}) {}

void Sender::connect(const Destination& destination) {
  Path path = kHasty;
  path.qkey = destination.qkey;
  qp_.connect(destination.address, path);
  srq_num_ = destination.srq_num;
}

ibv_send_wr Sender::work_request(Request& request) const {
  ibv_send_wr raw = qp_.work_request(request);
  raw.qp_type.xrc.remote_srqn = srq_num_;
  return raw;
}

Server::Server(const Endpoint& end, ibv_qp_type type, bool has_srq)
    : end_(end), type_(type), cq_(create_cq(end.context.get(), 4 * kDepth)) {
  if (type != IBV_QPT_XRC_SEND) {
    if (has_srq) srq_ = create_srq(end.pd.get(), kDepth);
    return;
  }
  ibv_xrcd_init_attr domain{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
  xrcd_ = own(ibv_open_xrcd(end.context.get(), &domain), "ibv_open_xrcd");
  ibv_srq_init_attr_ex init{
      .attr = {kDepth, 1},
      .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
      .srq_type = IBV_SRQT_XRC,
      .pd = end.pd.get(),
      .xrcd = xrcd_.get(),
      .cq = cq()};
  srq_ = own(ibv_create_srq_ex(end.context.get(), &init), "ibv_create_srq_ex");
}

void Server::create_qp() {
  ibv_qp_init_attr_ex init{.send_cq = cq(),
                           .recv_cq = cq(),
                           .srq = srq_.get(),
                           .cap = {1, kDepth, 1, 1},
                           .qp_type = type_,
                           .comp_mask = IBV_QP_INIT_ATTR_PD,
                           .pd = end_.pd.get()};
  if (xrcd_) init = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd_.get()};
  qp_ = own(ibv_create_qp_ex(end_.context.get(), &init), "ibv_create_qp_ex");
}

Destination Server::accept(const Address& sender) {
  if (!qp_) create_qp();
  // An XRC target has no QueuePair, and takes the attributes that its sender would.
  const Sender model(end_, type_);
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR}) {
    Transition step = model.qp().transition(state, sender, {.qkey = qkey_});
    must(ibv_modify_qp(qp_.get(), &step.attr, step.mask), "ibv_modify_qp");
  }
  Destination destination{model.qp().address(), 0, qkey_++};
  destination.address.qp_num = qp_->qp_num;
  if (xrcd_) must(ibv_get_srq_num(srq_.get(), &destination.srq_num), "ibv_get_srq_num");
  return destination;
}

ibv_qp_state Server::state() const {
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  must(ibv_query_qp(qp_.get(), &attr, IBV_QP_STATE, &init), "ibv_query_qp");
  return attr.qp_state;
}

void Server::move_to(ibv_qp_state state) const {
  ibv_qp_attr attr{.qp_state = state};
  must(ibv_modify_qp(qp_.get(), &attr, IBV_QP_STATE), "ibv_modify_qp");
}

void Server::destroy_qp() { qp_.reset(); }

void Server::post_receives(const ibv_sge& buffer) {
  for (uint32_t i = 0; i < kDepth; ++i) {
    ibv_sge sge = buffer;
    ibv_recv_wr request{.wr_id = next_id_, .sg_list = &sge, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    must(srq_ ? ibv_post_srq_recv(srq_.get(), &request, &refused) : ibv_post_recv(qp_.get(), &request, &refused),
         "posting a receive");
    outstanding_.insert(next_id_++);
  }
}

std::vector<ibv_wc> Server::poll() {
  std::vector<ibv_wc> completions;
  while (const std::optional<ibv_wc> completion = poll_one(cq())) {
    EXPECT_EQ(outstanding_.erase(completion->wr_id), 1U) << "receive " << completion->wr_id << " is not outstanding";
    completions.push_back(*completion);
  }
  return completions;
}

// Empty messages, which need no buffer, and one more than there can be receives.
void Server::send_until_empty() {
  destroy_qp();
  Sender sender(end_, type_);
  sender.connect(accept(sender.qp().address()));
  for (uint32_t i = 0; i <= kDepth && sender.execute({}) == IBV_WC_SUCCESS; ++i) poll();
}

void Server::settle(size_t may_be_lost) {
  if (qp_) move_to(IBV_QPS_ERR);
  const auto is_settled = [&] {
    poll();
    if (srq_) send_until_empty();
    return outstanding_.size() <= may_be_lost;
  };
  EXPECT_TRUE(eventually(is_settled)) << outstanding_.size() << " receives are lost";
}

}  // namespace softhca::test
