// Calls libstdc++, which a Rust program does not link. Needs no constructor to run.
#include "whereabouts.h"
#include <map>
#include <sstream>
#include <string>

int main() {
  say_where();
  std::istringstream text("to be or not to be");
  std::map<std::string, int> counts;
  for (std::string word; text >> word;)
    counts[word]++;
  for (const auto &[word, count] : counts)
    printf("%s=%d;", word.c_str(), count);
}
