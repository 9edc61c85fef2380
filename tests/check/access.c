#include <byteswap.h>

#include "harness.h"

// error remote-access: RDMA_READ of 8 bytes at 0x\w{1,8} .* outside the peer's region.* equals that region's low 32 bits
CASE(address_cut_to_32_bits) {
  CONNECT();
  POST(.opcode = IBV_WR_RDMA_READ, .remote = bug ? (uint32_t)end.peer.buffer : end.peer.buffer);  // <- posted here
  finish();
}
PEER(address_cut_to_32_bits) {
  offer(end.pd, end.buffer, kBufferBytes, kAllAccess);  // <- the peer's region was registered here
  CONNECT();
}

// error remote-access: which is 8192 bytes at 0x\w+: the access ends 4 bytes past its end
CASE(write_past_the_end) {
  CONNECT();
  POST(.remote = end.peer.buffer + kBufferBytes - (bug ? 4 : 8));  // <- posted here
  finish();
}
PEER(write_past_the_end) { CONNECT(); }

// error remote-access: With its bytes reversed, the address would be inside
CASE(address_in_network_order) {
  CONNECT();
  POST(.remote = bug ? bswap_64(end.peer.buffer) : end.peer.buffer);  // <- posted here
  finish();
}
PEER(address_in_network_order) { CONNECT(); }

// error remote-access: looks like an offset
CASE(offset_for_an_address) {
  CONNECT();
  POST(.remote = (bug ? 0 : end.peer.buffer) + 64);  // <- posted here
  finish();
}
PEER(offset_for_an_address) { CONNECT(); }

// error remote-access: uses the rkey 0x\w+, which names no region
CASE(unknown_rkey) {
  CONNECT();
  POST(.rkey = end.peer.rkey ^ (bug ? 0x5500 : 0));  // <- posted here
  finish();
}
PEER(unknown_rkey) { CONNECT(); }

// error remote-access: is the key of the peer's region with its bytes reversed
CASE(rkey_in_network_order) {
  CONNECT();
  POST(.rkey = bug ? bswap_32(end.peer.rkey) : end.peer.rkey);  // <- posted here
  finish();
}
PEER(rkey_in_network_order) { CONNECT(); }

// error remote-access: is of one of the requester's own regions
CASE(own_rkey) {
  CONNECT();
  POST(.rkey = bug ? end.mr->rkey : end.peer.rkey);  // <- posted here
  finish();
}
PEER(own_rkey) { CONNECT(); }

// error remote-access: is the peer's region's lkey
// options: --adapter strict
CASE(lkey_for_an_rkey) {
  CONNECT();
  POST(.rkey = bug ? end.peer.lkey : end.peer.rkey);  // <- posted here
  finish();
}
PEER(lkey_for_an_rkey) { CONNECT(); }

// error remote-access: was that of the peer's region until it was deregistered
CASE(peer_deregistered) {
  CONNECT();
  meet();
  POST();  // <- posted here
  finish();
}
PEER(peer_deregistered) {
  offer(end.pd, end.buffer, kBufferBytes, kAllAccess);  // <- the peer's region was registered here
  CONNECT();
  if (bug) withdraw();  // <- the peer's region was deregistered here
  meet();
}

// error remote-access: uses the peer's region in PD 2, through a queue in PD 1
CASE(remote_domain) {
  CONNECT();
  POST();  // <- posted here
  finish();
}
PEER(remote_domain) {
  offer(bug ? end.other_pd : end.pd, end.buffer, kBufferBytes, kAllAccess);  // <- the peer's region was registered here
  CONNECT();
}

// error remote-access: needs IBV_ACCESS_REMOTE_WRITE, and the peer's region has IBV_ACCESS_LOCAL_WRITE\.
CASE(remote_rights) {
  CONNECT();
  POST();  // <- posted here
  finish();
}
PEER(remote_rights) {
  const int access = bug ? IBV_ACCESS_LOCAL_WRITE : kAllAccess;
  offer(end.pd, end.buffer, kBufferBytes, access);  // <- the peer's region was registered here
  CONNECT();
}

// error remote-access: needs IBV_ACCESS_REMOTE_WRITE, and the qp_access_flags of the peer's QP
CASE(qp_rights) {
  CONNECT();
  POST();  // <- posted here
  finish();
}
PEER(qp_rights) {
  CONNECT(.access_withheld = bug ? IBV_ACCESS_REMOTE_WRITE : 0);  // <- the peer's QP 0x\w+ was connected here
}

// error remote-access: ATOMIC_FETCH_AND_ADD .* not aligned to 8 bytes
CASE(misaligned_atomic) {
  CONNECT();
  POST(.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .remote = end.peer.buffer + (bug ? 4 : 8));  // <- posted here
  finish();
}
PEER(misaligned_atomic) { CONNECT(); }

// error local-access: has a buffer of 8 bytes at 0x\w+ that uses the lkey 0x\w+, which names no region
CASE(unknown_lkey) {
  CONNECT();
  POST(.lkey = end.mr->lkey ^ (bug ? 0x5500 : 0));  // <- posted here
  finish();
}

// error local-access: was that of the region until it was deregistered
CASE(own_region_deregistered) {
  CONNECT();
  const uint32_t lkey = end.mr->lkey;
  if (bug) withdraw();  // <- the region was deregistered here
  POST(.lkey = lkey);   // <- posted here
  finish();
}

// error local-access: uses the region in PD 2, through a queue in PD 1
CASE(local_domain) {
  offer(bug ? end.other_pd : end.pd, end.buffer, kBufferBytes, kAllAccess);  // <- the region was registered here
  CONNECT();
  POST();  // <- posted here
  finish();
}

// error local-access: needs IBV_ACCESS_LOCAL_WRITE, and the region has 0
CASE(local_rights) {
  offer(end.pd, end.buffer, kBufferBytes, bug ? 0 : kAllAccess);  // <- the region was registered here
  CONNECT();
  POST(.opcode = IBV_WR_RDMA_READ);  // <- posted here
  finish();
}
PEER(local_rights) { CONNECT(); }

// error local-access: the access starts 16 bytes before it
CASE(local_bounds) {
  char* start = end.buffer;
  offer(end.pd, start + 16, 4096, kAllAccess);  // <- the region was registered here
  CONNECT();
  POST(.local = start + (bug ? 0 : 16));  // <- posted here
  finish();
}
PEER(local_bounds) { CONNECT(); }

// error local-access: LOC_LEN_ERR \(1\): an atomic has exactly 8 bytes
CASE(short_atomic) {
  CONNECT();
  POST(.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .length = bug ? 4 : 8);  // <- posted here
  finish();
}

// error local-access: The receive that it took at the peer's QP 0x\w+ \(wr_id 77\) .* needs IBV_ACCESS_LOCAL_WRITE
CASE(receive_without_rights) {
  CONNECT();
  meet();
  POST(.opcode = IBV_WR_SEND);  // <- ^posted here
  finish();
}
PEER(receive_without_rights) {
  offer(end.pd, end.buffer, kBufferBytes, bug ? 0 : kAllAccess);  // <- the peer's region was registered here
  CONNECT();
  post_receive(8);  // <- the receive was posted here
  meet();
}
