import { execFileSync, spawnSync } from 'node:child_process'
import { copyFileSync, mkdirSync, symlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, test } from 'vitest'
import { scratchDir } from '../support/nodes.js'

const ROOT = fileURLToPath(new URL('../..', import.meta.url))

test.each([[['es2022']], [['es2022', 'dom']]])(
  'a program compiles without skipLibCheck, with %s, and `using` ends what it opens',
  (lib) => {
    const project = scratchDir()
    mkdirSync(join(project, 'node_modules'))
    symlinkSync(ROOT, join(project, 'node_modules/weightsync'))
    copyFileSync(join(ROOT, 'test/types/agent.ts'), join(project, 'agent.mts'))
    const compilerOptions = { strict: true, module: 'nodenext', target: 'es2022', lib }
    writeFileSync(join(project, 'tsconfig.json'), JSON.stringify({ compilerOptions, files: ['agent.mts'] }))
    const { status, stdout } = spawnSync(join(ROOT, 'node_modules/.bin/tsc'), ['-p', project], { encoding: 'utf8' })
    expect({ status, stdout }).toEqual({ status: 0, stdout: '' })
    expect(execFileSync(process.execPath, [join(project, 'agent.mjs')], { encoding: 'utf8' })).toBe('[3,1,1,0]\n')
  },
)
