#include "textflag.h"

// func evictLine(p *byte)
TEXT ·evictLine(SB), NOSPLIT, $0-8
	MOVD p+0(FP), R0
	DC   CIVAC, R0
	DSB  $15
	RET
