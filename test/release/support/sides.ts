// The two packages under test, known only by their package.json, so that files inside either may move.
import { readFileSync } from 'node:fs'
import { join } from 'node:path'

const { RELEASED_PACKAGE, CURRENT_PROJECT } = process.env
if (!RELEASED_PACKAGE || !CURRENT_PROJECT) throw new Error('Run these checks with .ci/release.')

/** A project that has our packed package in its node_modules. */
export const project = CURRENT_PROJECT

function side(name, root) {
  const manifest = join(root, 'package.json')
  const main = join(root, JSON.parse(readFileSync(manifest, 'utf8')).bin.weightsync)
  return { name, root, main }
}

export const released = side('released', RELEASED_PACKAGE)
export const current = side('current', join(project, 'node_modules/weightsync'))
