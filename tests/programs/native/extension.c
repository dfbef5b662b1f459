int offered_by_host(void);
int extend(void) { return offered_by_host() + 1; }
