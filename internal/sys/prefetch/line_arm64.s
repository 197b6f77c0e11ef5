#include "textflag.h"

// func Read(l Line)
TEXT ·Read(SB), NOSPLIT, $0-8
	MOVD l+0(FP), R0
	PRFM (R0), PLDL1KEEP
	RET

// func Write(l Line)
TEXT ·Write(SB), NOSPLIT, $0-8
	MOVD l+0(FP), R0
	PRFM (R0), PSTL1KEEP
	RET
