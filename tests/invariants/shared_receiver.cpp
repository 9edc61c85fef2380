#include "invariants/shared_receiver.h"

#include <arpa/inet.h>

#include <set>

#include "support/stream.h"
#include "support/wait.h"

namespace softhca::test {

SharedReceiver::SharedReceiver(ibv_qp_type type) : end_({.type = type, .srq = type == IBV_QPT_RC}) {
  end_.qp.connect(end_.qp.address());
  for (uint32_t slot = 0; slot < end_.shape.depth; ++slot) post(slot);
}

Running<ibv_wc_status> SharedReceiver::start_sender(Peer& peer, uint32_t label) {
  peer.open({.type = end_.shape.type});
  connect(end_.srq ? end_.add_qp() : end_.qp, peer, {.min_rnr_timer = 1});
  return peer.start([=](Endpoint& end) {
    return flood(end,
                 {.opcode = IBV_WR_SEND_WITH_IMM, .sges = {end.memory.put({0, label, label})}, .immediate = label});
  });
}

void SharedReceiver::take_from(uint32_t label, size_t count) {
  const auto deadline = Clock::now() + kDeadline;
  while (count > 0) {
    if (Clock::now() > deadline) fail(ETIME, "waiting for one sender among several");
    const ibv_wc completion = take();
    if (completion.status == IBV_WC_SUCCESS && ntohl(completion.imm_data) == label) --count;
    post(completion.wr_id);
  }
}

void SharedReceiver::disconnect_newest_sender() {
  if (end_.srq) end_.qps.back().move_to(IBV_QPS_ERR);
}

void SharedReceiver::expect_every_buffer_back() {
  std::set<uint64_t> slots;
  while (slots.size() < end_.shape.depth) ASSERT_TRUE(slots.insert(take().wr_id).second);
  EXPECT_TRUE(stays_empty(end_.recv_cq.get()));
}

ibv_wc SharedReceiver::take() {
  const ibv_wc completion = next_completion(end_.recv_cq.get());
  if (completion.status == IBV_WC_WR_FLUSH_ERR) return completion;
  const uint32_t label = ntohl(completion.imm_data);
  if (completion.status != IBV_WC_SUCCESS || end_.payload_length(completion) != label) {
    fail(EBADMSG, ibv_wc_status_str(completion.status));
  }
  const std::span<uint8_t> bytes = end_.memory.bytes().subspan(completion.wr_id * kSlot, label);
  EXPECT_TRUE(matches(bytes, label));
  std::fill(bytes.begin(), bytes.end(), 0);
  return completion;
}

void SharedReceiver::post(uint64_t slot) const { end_.receive({end_.memory.sge(slot * kSlot, kSlot)}, slot); }

}  // namespace softhca::test
