#include "support/stream.h"

#include <arpa/inet.h>

#include "support/wait.h"

namespace softhca::test {
namespace {

// A message's immediate data holds its sender and number, and decides its length and pattern.
constexpr int kSenderShift = 24;

// Every other message is short enough to travel beside its completion.
size_t length_of(uint32_t label) { return label * 37 % (label % 2 == 0 ? 65 : kSlot + 1); }

}  // namespace

void send_stream(const Endpoint& end, uint32_t sender, uint32_t first, uint32_t last) {
  for (uint32_t posted = first, done = first; done < last; ++done) {
    for (; posted < last && posted - done < end.shape.depth; ++posted) {
      const uint32_t label = sender << kSenderShift | posted;
      const ibv_sge sge = end.memory.put({posted % end.shape.depth * kSlot, length_of(label), label});
      end.qp.post({.opcode = IBV_WR_SEND_WITH_IMM, .sges = {sge}, .id = posted, .immediate = label});
    }
    ASSERT_TRUE(completes(end.send_cq.get(), done));
  }
}

StreamReceiver::StreamReceiver(const Endpoint& end) : end_(end) {
  for (uint32_t slot = 0; slot < end.shape.depth; ++slot) post(slot);
}

void StreamReceiver::post(uint64_t slot) const { end_.receive({end_.memory.sge(slot * kSlot, kSlot)}, slot); }

testing::AssertionResult StreamReceiver::take(const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) return testing::AssertionFailure() << ibv_wc_status_str(completion.status);
  const uint32_t label = ntohl(completion.imm_data);
  const uint32_t sender = label >> kSenderShift;
  const uint32_t number = label - (sender << kSenderShift);
  const size_t length = end_.payload_length(completion);
  if (number != taken_[sender] || length != length_of(label)) {
    return testing::AssertionFailure() << "sender " << sender << " delivered message " << number << " of " << length
                                       << " bytes, when " << taken_[sender] << " was due";
  }
  ++taken_[sender];
  auto result = matches(end_.memory.bytes().subspan(completion.wr_id * kSlot, length), label);
  post(completion.wr_id);
  return result ? result : result << ", in message " << number << " of sender " << sender;
}

testing::AssertionResult StreamReceiver::take_until(uint32_t sender, uint32_t count) {
  while (taken_[sender] < count) {
    if (auto result = take(next_completion(end_.recv_cq.get())); !result) return result;
  }
  return testing::AssertionSuccess();
}

}  // namespace softhca::test
