__attribute__((target_clones("sse4.2", "default"))) int triple(int value) { return 3 * value; }
int main(int argc, char **argv) { return triple(argc); }
