#!/bin/sh
# usage: test.sh SERVER CLIENT NOTE
# Passes if the client's note arrives on the server's board.
set -eu

# The client starts when the server has said that it listens.
timeout 60 "$1" 127.0.0.1 | {
  read -r _
  "$2" 127.0.0.1 "$3"
  grep -Fx "the board now says: $3"
}
