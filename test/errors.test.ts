import { readFileSync } from 'node:fs'
import { expect, test } from 'vitest'
import { ERROR_CODES, quote, toWeightSyncError } from '../src/errors.js'

test('the troubleshooting page has every code', () => {
  const page = readFileSync(new URL('../docs/errors.md', import.meta.url), 'utf8')
  expect(ERROR_CODES.filter((code) => !page.includes(`\`${code}\``))).toEqual([])
})

test('a full disk is a named error that can be retried', () => {
  const error = Object.assign(new Error('no space left on device'), { code: 'ENOSPC', syscall: 'write' })
  expect(toWeightSyncError(error)).toMatchObject({ code: 'disk_full', retryable: true, cause: error })
})

test('a quoted name cannot steer a terminal', () => {
  expect(quote('a\u001b[2J\n\u009b\u202eb')).toBe('"a\\u001b[2J\\n\\u009b\\u202eb"')
})
