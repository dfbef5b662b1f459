// Calls the one function that no_libc.c exports.
void say(const char *text);

int main(void) {
  say("said without libc\n");
  return 7;
}
