#include "textflag.h"

// func Read(l Line)
TEXT ·Read(SB), NOSPLIT, $0-8
	MOVQ       l+0(FP), AX
	PREFETCHT0 (AX)
	RET

// func Write(l Line)
TEXT ·Write(SB), NOSPLIT, $0-8
	MOVQ l+0(FP), AX

	// PREFETCHW (AX), which the assembler lacks. Intel's CPUs before Broadwell ignore it.
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08
	RET
