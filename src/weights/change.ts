/** Which units (see `unitBytes`) of a tensor may differ: ascending indices without repeats, or any of them. */
export type Change = Uint32Array | 'whole'
