// `fail`, the selectors, and the calls of <softhca/testing.h>.
#include <fcntl.h>

#include "faults/fault.h"

namespace softhca::test {
namespace {

int errno_if(bool failed) { return failed ? errno : 0; }
int errno_if_minus_one(long result) { return errno_if(result == -1); }

TEST(Fail, EachVerbFailsInItsOwnConventionAndChangesNothing) {
  Endpoint end({.srq = true, .api = PostApi::kWr});
  end.qp.connect(end.qp.address());
  ibv_context* context = end.context.get();
  ibv_pd* pd = end.pd.get();
  ibv_qp* qp = end.qp.get();
  ibv_cq* cq = end.send_cq.get();
  ibv_port_attr port{};
  ibv_device_attr device{};
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  ibv_qp_init_attr init = end.qp_init_attr();
  ibv_srq_init_attr srq{.attr = {4, 1}};
  ibv_ah_attr path = route_to(context, end.qp.address(), true);
  ibv_td_init_attr td{};
  ibv_alloc_dm_attr dm{64};
  ibv_xrcd_init_attr xrcd{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
  ibv_send_wr send{};
  ibv_send_wr* bad = nullptr;
  ibv_gid gid{};
  ibv_wc completion{};
  ibv_async_event event{};
  __be16 pkey = 0;
  void* user = nullptr;
  const std::vector<std::pair<std::string, std::function<int()>>> calls{
      {"ibv_get_device_list", [&] { return errno_if(ibv_get_device_list(nullptr) == nullptr); }},
      {"ibv_open_device", [&] { return refusal(ibv_open_device(context->device)); }},
      {"ibv_close_device", [&] { return errno_if_minus_one(ibv_close_device(context)); }},
      {"ibv_query_device", [&] { return ibv_query_device(context, &device); }},
      {"ibv_query_port", [&] { return ibv_query_port(context, 1, &port); }},
      {"ibv_query_gid", [&] { return errno_if_minus_one(ibv_query_gid(context, 1, 0, &gid)); }},
      {"ibv_query_pkey", [&] { return errno_if_minus_one(ibv_query_pkey(context, 1, 0, &pkey)); }},
      {"ibv_get_async_event", [&] { return errno_if_minus_one(ibv_get_async_event(context, &event)); }},
      {"ibv_alloc_pd", [&] { return refusal(ibv_alloc_pd(context)); }},
      {"ibv_dealloc_pd", [&] { return ibv_dealloc_pd(end.other_pd.get()); }},
      {"ibv_alloc_td", [&] { return refusal(ibv_alloc_td(context, &td)); }},
      {"ibv_alloc_mw", [&] { return refusal(ibv_alloc_mw(pd, IBV_MW_TYPE_1)); }},
      {"ibv_alloc_dm", [&] { return refusal(ibv_alloc_dm(context, &dm)); }},
      {"ibv_open_xrcd", [&] { return refusal(ibv_open_xrcd(context, &xrcd)); }},
      {"ibv_reg_mr", [&] { return refusal(ibv_reg_mr(pd, &gid, sizeof gid, 0)); }},
      {"ibv_rereg_mr",
       [&] {
         return errno_if(ibv_rereg_mr(end.memory.mr(), IBV_REREG_MR_CHANGE_ACCESS, pd, nullptr, 0, 0) ==
                         IBV_REREG_MR_ERR_CMD);
       }},
      {"ibv_dereg_mr", [&] { return ibv_dereg_mr(end.memory.mr()); }},
      {"ibv_create_ah", [&] { return refusal(ibv_create_ah(pd, &path)); }},
      {"ibv_create_comp_channel", [&] { return refusal(ibv_create_comp_channel(context)); }},
      {"ibv_get_cq_event", [&] { return errno_if_minus_one(ibv_get_cq_event(end.channel.get(), &cq, &user)); }},
      {"ibv_create_cq", [&] { return refusal(ibv_create_cq(context, 1, nullptr, nullptr, 0)); }},
      {"ibv_resize_cq", [&] { return ibv_resize_cq(cq, 1000); }},
      {"ibv_req_notify_cq", [&] { return ibv_req_notify_cq(cq, 0); }},
      {"ibv_poll_cq", [&] { return -ibv_poll_cq(cq, 1, &completion); }},
      {"ibv_create_srq", [&] { return refusal(ibv_create_srq(pd, &srq)); }},
      {"ibv_modify_srq", [&] { return ibv_modify_srq(end.srq.get(), &srq.attr, IBV_SRQ_LIMIT); }},
      {"ibv_query_srq", [&] { return ibv_query_srq(end.srq.get(), &srq.attr); }},
      {"ibv_post_srq_recv", [&] { return end.qp.try_receive({end.memory.sge(0, 8)}); }},
      {"ibv_create_qp", [&] { return refusal(ibv_create_qp(pd, &init)); }},
      {"ibv_modify_qp", [&] { return ibv_modify_qp(qp, &attributes, IBV_QP_STATE); }},
      {"ibv_query_qp", [&] { return ibv_query_qp(qp, &attributes, IBV_QP_STATE, &init); }},
      {"ibv_destroy_qp", [&] { return ibv_destroy_qp(qp); }},
      {"ibv_attach_mcast", [&] { return ibv_attach_mcast(qp, &gid, 0); }},
      {"ibv_post_send", [&] { return ibv_post_send(qp, &send, &bad); }},
      {"ibv_wr_complete", [&] { return end.qp.try_post({.opcode = IBV_WR_RDMA_WRITE}); }},
  };
  for (const auto& [name, call] : calls) {
    const Fault fault("fail,errno=EXDEV,call=" + name);
    EXPECT_EQ(call(), EXDEV) << name;
    EXPECT_EQ(fault.firings(), 1) << name;
  }
  EXPECT_EQ(bad, &send);
  EXPECT_EQ(cq->cqe, 255);
  EXPECT_TRUE(stays_empty(cq));
  EXPECT_EQ(end.qp.execute({IBV_WR_RDMA_WRITE, {end.memory.put({0, 8, 1})}, end.memory.remote() + 8}), IBV_WC_SUCCESS);
  EXPECT_FALSE(readable(end.channel->fd, kWatch));
}

// Which of ten writes, with ids from 1, are refused.
std::string refused_by(const std::string& selectors, bool on_other_qp = false) {
  Endpoint end;
  end.qp.connect(end.qp.address());
  const Fault fault("fail,call=ibv_post_send" + selectors, on_other_qp ? end.add_qp().get() : nullptr);
  std::string marks;
  for (uint64_t id = 1; id <= 10; ++id)
    marks += end.qp.try_post({.opcode = IBV_WR_RDMA_WRITE, .id = id}) == ENOMEM ? 'x' : '.';
  return marks;
}

TEST(Selectors, ChooseTheOccasions) {
  EXPECT_EQ(refused_by(""), "xxxxxxxxxx");
  EXPECT_EQ(refused_by(",nth=3"), "..x.......");
  EXPECT_EQ(refused_by(",every=4"), "...x...x..");
  EXPECT_EQ(refused_by(",nth=2,every=4"), ".x...x...x");
  EXPECT_EQ(refused_by(",wr_id=0xa"), ".........x");
  EXPECT_EQ(refused_by(",opcode=write,port=1,device=softhca0,node=default,rate=1,nth=1"), "x.........");
  for (const char* selector :
       {",opcode=send", ",port=2", ",device=mlx5_0", ",node=b", ",rate=0", ",after=1h", ",for=0s", ",qp=0x7777"}) {
    EXPECT_EQ(refused_by(selector), "..........") << selector;
  }
  EXPECT_EQ(refused_by("", true), "..........");
}

TEST(Selectors, ARateIsAProbability) {
  const auto context = open_device();
  const Fault fault("fail,call=ibv_alloc_pd,rate=0.25");
  int refused = 0;
  for (int i = 0; i < 400; ++i) refused += refusal(ibv_alloc_pd(context.get())) == ENOMEM ? 1 : 0;
  EXPECT_EQ(fault.firings(), refused);
  EXPECT_NEAR(refused, 100, 40);
}

TEST(Testing, SaysWhatIsWrongWithARule) {
  EXPECT_EQ(softhca_arm("dorp", nullptr), -1);
  EXPECT_EQ(errno, EINVAL);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "did you mean drop?", softhca_error());
  EXPECT_EQ(softhca_firings(1 << 30), -1);
  EXPECT_EQ(softhca_findings("leek"), -1);
  EXPECT_EQ(softhca_finding(1000, nullptr, 0), -1);
  EXPECT_EQ(errno, ENOENT);
}

TEST(Testing, AHeldCqKeepsItsCompletionsAndItsEvent) {
  Pair pair;
  ibv_cq* cq = pair.local.send_cq.get();
  for (const bool is_armed_first : {true, false}) {
    if (is_armed_first) must(ibv_req_notify_cq(cq, 0), "ibv_req_notify_cq");
    must(softhca_hold(cq), "softhca_hold");
    pair.local.qp.post(write_of(pair, 1));
    pair.local.qp.post(write_of(pair, 2));
    if (!is_armed_first) must(ibv_req_notify_cq(cq, 0), "ibv_req_notify_cq");
    pair.peer.run([](Endpoint& end) { EXPECT_TRUE(end.memory.holds({{0, 8, 1}})); });
    EXPECT_TRUE(stays_empty(cq));
    EXPECT_FALSE(readable(pair.local.channel->fd, kWatch));
    must(softhca_release(cq), "softhca_release");
    EXPECT_EQ(next_cq_event(pair.local.channel.get()), cq);
    EXPECT_TRUE(completes(cq, 1));
    EXPECT_TRUE(completes(cq, 2));
  }
}

}  // namespace
}  // namespace softhca::test
