import type { DType } from '../tensors/dtypes.js'

/** A unit's exponent is `(bits >> shift) & mask`. It is part of the sparse and dense formats. */
interface ExponentField {
  readonly shift: number
  readonly mask: number
}

const EXPONENT_FIELDS: Partial<Record<DType, ExponentField>> = {
  F8_E5M2: { shift: 2, mask: 0x1f },
  F8_E5M2FNUZ: { shift: 2, mask: 0x1f },
  F8_E4M3: { shift: 3, mask: 0x0f },
  F8_E4M3FNUZ: { shift: 3, mask: 0x0f },
  F16: { shift: 10, mask: 0x1f },
  BF16: { shift: 7, mask: 0xff },
  F32: { shift: 23, mask: 0xff },
  F64: { shift: 52, mask: 0xff },
}

const NO_EXPONENT: ExponentField = { shift: 0, mask: 0 }

export function exponentField(dtype: DType): ExponentField {
  return EXPONENT_FIELDS[dtype] ?? NO_EXPONENT
}

const allSet = (mask: bigint) => ({ mask, pattern: mask })

/** A number is NaN or infinite when its bits under `mask` equal `pattern`. The other dtypes have no such value. */
export const NON_FINITE_BITS: Partial<Record<DType, { readonly mask: bigint; readonly pattern: bigint }>> = {
  F8_E5M2: allSet(0x7cn),
  F8_E4M3: allSet(0x7fn),
  F8_E8M0: allSet(0xffn),
  F8_E4M3FNUZ: { mask: 0xffn, pattern: 0x80n },
  F8_E5M2FNUZ: { mask: 0xffn, pattern: 0x80n },
  F16: allSet(0x7c00n),
  BF16: allSet(0x7f80n),
  F32: allSet(0x7f80_0000n),
  C64: allSet(0x7f80_0000n),
  F64: allSet(0x7ff0_0000_0000_0000n),
}
