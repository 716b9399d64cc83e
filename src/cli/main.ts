#!/usr/bin/env node
import { runProgram } from './program.js'

// A reader that leaves early, as `head` does, is no reason to fail or to stop a daemon.
for (const stream of [process.stdout, process.stderr]) stream.on('error', () => {})

process.exitCode = await runProgram(process.argv.slice(2))
