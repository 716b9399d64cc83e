// Loaded into each daemon with --import. Its stdin closes when the testnet ends, even by SIGKILL, and then it stops.
process.stdin
  .on('end', () => process.kill(process.pid, 'SIGTERM'))
  .resume()
  .unref()
