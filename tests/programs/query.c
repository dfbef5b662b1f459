// Has SQLite find the number below 1,000 with the longest Collatz chain.
#include "whereabouts.h"
#include <sqlite3.h>

static const char QUERY[] =
    "CREATE TABLE starts AS"
    "  WITH RECURSIVE up(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < 999)"
    "  SELECT n FROM up;"
    "WITH RECURSIVE chain(start, n) AS ("
    "  SELECT n, n FROM starts UNION ALL"
    "  SELECT start, iif(n % 2, 3 * n + 1, n / 2) FROM chain WHERE n > 1)"
    "SELECT start, count(*) AS terms FROM chain GROUP BY start ORDER BY terms DESC LIMIT 1;";

static int print_row(void *unused, int columns, char **values, char **names) {
  for (int i = 0; i < columns; i++)
    printf("%s=%s;", names[i], values[i]);
  return 0;
}

int main(void) {
  say_where();
  sqlite3 *database;
  if (sqlite3_open(":memory:", &database) || sqlite3_exec(database, QUERY, print_row, NULL, NULL)) {
    fprintf(stderr, "%s\n", sqlite3_errmsg(database));
    return 1;
  }
  return sqlite3_close(database);
}
