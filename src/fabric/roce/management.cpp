#include "fabric/roce/management.h"

#include <fmt/format.h>
#include <linux/errqueue.h>

#include <algorithm>
#include <charconv>

#include "fabric/roce/netdev.h"
#include "os/error.h"

namespace softhca::fabric::roce {
namespace {

using device::WireCounters;

std::string listener_topic(uint16_t space, uint16_t port) { return fmt::format("listener/{}/{}", space, port); }

// An address in a mark: itself, "4" or "6" for a family's wildcard, or nothing for both.
std::string listener_address(const Claim::Terms& terms) {
  if (!terms.address.ip.is_wildcard()) return terms.address.ip.text();
  if (!terms.one_family) return "";
  return terms.address.ip.is_ipv4() ? "4" : "6";
}

bool covers(std::string_view wide, std::string_view narrow) {
  const bool is_ipv6 = narrow.find(':') != std::string_view::npos;
  return wide == narrow || wide.empty() || (narrow.size() > 1 && wide == (is_ipv6 ? "6" : "4"));
}

}  // namespace

Management::Management(Lanes& lanes, Transmitter& transmitter, WireCounters& counters)
    : lanes_(lanes), transmitter_(transmitter), counters_(counters) {
  set_option(lanes.own_socket(), IPPROTO_IP, IP_RECVERR, 1);
  set_option(lanes.own_socket(), IPPROTO_IPV6, IPV6_RECVERR, 1);
}

// A mark reads LANE/SERIAL/ADDRESS.
std::optional<Management::Listener> Management::find_listener(uint16_t space, uint16_t port,
                                                              const std::string& address) const {
  for (const std::string& mark : lanes_.marks().find(listener_topic(space, port))) {
    const std::string_view its_address = std::string_view(mark).substr(mark.rfind('/') + 1);
    if (!covers(its_address, address) && !covers(address, its_address)) continue;
    Listener listener{};
    std::from_chars(mark.data(), mark.data() + mark.size(), listener.lane);
    std::from_chars(mark.data() + (mark.find('/') + 1), mark.data() + mark.size(), listener.serial);
    return listener;
  }
  return std::nullopt;
}

void Management::advertise(uint64_t listener, const Claim::Terms& terms) {
  const std::string address = listener_address(terms);
  os::require(!find_listener(terms.space, terms.address.port, address), EADDRINUSE);
  listeners_[listener] = lanes_.marks().leave(listener_topic(terms.space, terms.address.port),
                                              fmt::format("{}/{}/{}", lane(), listener, address));
}

void Management::send(const Route& route, const Mad& mad) {
  // First, or a disconnection could overtake the ACK of the peer's last request.
  transmitter_.release();
  Transmitter::Burst burst(transmitter_);
  burst.aim(route);
  const Headers headers{.service = Service::kUd,
                        .opcode = Opcode::kSendOnly,
                        .dest_qp = kManagementQp,
                        .qkey = kManagementQkey,
                        .src_qp = kManagementQp};
  const std::array bytes = write_mad(mad);
  std::copy(bytes.begin(), bytes.end(), burst.begin(headers, bytes.size()).begin());
  burst.commit();
}

void Management::receive(const Route& route, const Packet& packet, Bytes datagram, bool was_passed_on) {
  const Headers& headers = packet.headers;
  if (headers.service != Service::kUd || headers.qkey != kManagementQkey || !headers.in_default_partition)
    return counters_.add(WireCounters::kMisaddressed);
  const std::optional<Mad> mad = parse_mad(packet.payload);
  if (!mad) return counters_.add(WireCounters::kMalformed);

  std::optional<Listener> listener;
  if (mad->is_request()) listener = find_listener(mad->space, mad->port, route.destination.text());
  const uint8_t owner = mad->is_request() ? listener.value_or(Listener{lane()}).lane : mad->receiver >> 24;
  if (owner == lane() || was_passed_on || !(listener || lanes_.note_stray(owner))) {
    waiting_.push_back({{route.destination, route.source}, *mad, listener && owner == lane() ? listener->serial : 0});
  } else {
    lanes_.pass_on(owner, route, datagram);
    counters_.add(WireCounters::kForwarded);
  }
}

void Management::dispatch() {
  if (waiting_.empty()) return;
  for (const auto& [back, mad, listener] : std::exchange(waiting_, {})) {
    if (client_ == nullptr || !client_->take(mad, back, listener)) turn_away(back, mad);
  }
}

void Management::turn_away(const Route& back, const Mad& mad) {
  using Kind = Mad::Kind;
  Mad answer{.kind = Kind::kRej,
             .transaction = mad.transaction,
             .sender = mad.receiver,
             .receiver = mad.sender,
             .reason = Mad::kUnknownId};
  if (mad.kind == Kind::kReq) {
    answer.reason = Mad::kNoListener;
  } else if (mad.kind == Kind::kSidrReq) {
    answer = {.kind = Kind::kSidrRep,
              .transaction = mad.transaction,
              .receiver = mad.sender,
              .reason = Mad::kSidrUnsupported,
              .space = mad.space,
              .port = mad.port};
  } else if (mad.kind == Kind::kDreq) {
    answer.kind = Kind::kDrep;
  } else if (mad.kind == Kind::kRep || (mad.kind == Kind::kMra && mad.subject == Mad::kOfOther)) {
    answer.subject = mad.kind == Kind::kRep ? Mad::kOfRep : Mad::kOfOther;
  } else {
    return counters_.add(WireCounters::kMisaddressed);
  }
  send(back, answer);
}

void Management::read_errors() {
  for (;;) {
    sockaddr_in6 destination{};
    Ancillary ancillary{};
    constexpr size_t kSenderAt = kBthBytes + kDethBytes + Mad::kSenderAt;
    std::array<std::byte, kSenderAt + 4> quoted{};
    iovec span{quoted.data(), quoted.size()};
    msghdr message{.msg_name = &destination,
                   .msg_namelen = sizeof destination,
                   .msg_iov = &span,
                   .msg_iovlen = 1,
                   .msg_control = &ancillary,
                   .msg_controllen = sizeof ancillary};
    if (recvmsg(lanes_.own_socket().get(), &message, MSG_ERRQUEUE | MSG_DONTWAIT) < 0) return;
    if (client_ == nullptr || ntohs(destination.sin6_port) != kRocePort || get<3>(quoted, 5) != kManagementQp) continue;
    for (cmsghdr* item = CMSG_FIRSTHDR(&message); item != nullptr; item = CMSG_NXTHDR(&message, item)) {
      if (item->cmsg_type == (item->cmsg_level == IPPROTO_IP ? IP_RECVERR : IPV6_RECVERR))
        client_->on_unreachable(get<4>(quoted, kSenderAt), ip_of(reinterpret_cast<const sockaddr*>(&destination)),
                                static_cast<int>(ancillary_value<sock_extended_err>(item).ee_errno));
    }
  }
}

void Management::before_exit() {
  if (client_ != nullptr) client_->before_exit();
}

}  // namespace softhca::fabric::roce
