#include <cstdio>
#include <cstdlib>
#include <sstream>

static int live;
void *operator new(std::size_t len) { return live++, static_cast<char *>(std::malloc(len + 16)) + 16; }
void operator delete(void *block) noexcept { live--, std::free(static_cast<char *>(block) - 16); }

int main() {
  {
    std::ostringstream text;
    text << std::string(100, 'x');
    std::printf("%zu\n", text.str().size());
  }
  return live;
}
