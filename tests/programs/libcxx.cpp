// Uses libc++'s strings, containers, streams, threads and exceptions. With FUTURES, an exception
// also passes between threads.
#include "whereabouts.h"
#include <map>
#include <sstream>
#include <stdexcept>
#include <thread>
#ifdef FUTURES
#include <future>
#endif

struct Own : std::runtime_error {
  using runtime_error::runtime_error;
};

int main() {
  say_where();
  std::map<std::string, int> counts{{"libc++", _LIBCPP_VERSION > 0}};
  std::ostringstream text;
  std::thread([&] { text << counts.begin()->first << ' ' << counts.at("libc++"); }).join();
  try {
#ifdef FUTURES
    std::async(std::launch::async, [&] { throw Own(text.str()); }).get();
#endif
    throw Own(text.str());
  } catch (const std::exception &error) {
    puts(error.what());
  }
}
