#include "fabric/local/notices.h"

#include "fabric/local/member_socket.h"

namespace softhca::fabric {

Delivery post_notice(const Directory& directory, std::string_view text) {
  const std::unique_ptr<Registry> registry = Registry::observe(directory);
  if (!registry) return {};
  NoticeBoard& board = registry->board();
  std::vector<ProcessId> unread;
  uint32_t number = 0;
  {
    // Two notices must not take one place, nor a process join unseen and still read this one.
    const Directory::Gate gate(directory);
    number = board.posted;
    NoticeBoard::Notice& notice = board.notices[number % board.notices.size()];
    notice.text = {};
    text.copy(notice.text.data(), notice.text.size());
    notice.takers = 0;
    // Counted first, since the notice may end one of them at once.
    registry->for_each_member([&](ProcessId process, const Member& /*member*/) { unread.push_back(process); });
    ++board.posted;
  }
  const auto members = static_cast<uint32_t>(unread.size());
  os::DatagramSocket socket;
  const Message wake{Message::Kind::kWake};
  for (const ProcessId process : unread)
    socket.send(registry->socket_path(process), std::as_bytes(std::span(&wake, 1)));

  const os::Instant limit = os::Clock::now() + std::chrono::seconds(2);
  for (os::Backoff backoff; !unread.empty() && os::Clock::now() < limit; backoff.pause()) {
    std::erase_if(unread, [&](ProcessId process) {
      return !registry->is_alive(process) || static_cast<int32_t>(registry->member(process).notices_read - number) > 0;
    });
  }
  return {members, board.notices[number % board.notices.size()].takers, static_cast<uint32_t>(unread.size())};
}

}  // namespace softhca::fabric
