// Prints its arguments in brackets, and returns how many there were.
#include "whereabouts.h"

int main(int argc, char **argv) {
  say_where();
  for (char **argument = argv; *argument; argument++)
    printf("[%s]\n", *argument);
  return argc;
}
