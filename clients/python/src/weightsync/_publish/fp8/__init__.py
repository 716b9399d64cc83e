"""`publish(quantize="fp8")`. Imported only by a call that asks for it, since it needs torch."""
