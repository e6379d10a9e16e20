// Tells the user that Spillway goes on in a way they may not expect.
#pragma once

#include <string>

namespace spillway {

// Prints "spillway: <message>" to stderr, once in a process for each distinct message.
void notice(const std::string& message);

// Ends the process, for when Spillway's records can no longer be trusted. It allocates nothing.
[[noreturn]] void stop_process(const char* cause);

}  // namespace spillway
