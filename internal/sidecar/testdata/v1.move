{
  "version": 1,
  "last": {
    "id": "18446744073709551615",
    "handover": {"from": {"identity": "a", "run": "1", "token": "2"}, "to": {"identity": "b", "run": "3", "token": "4"}},
    "replaced": "b2xk",
    "from": {"file": "/srv/a.raw"},
    "to": {"targets": ["nvme+tcp://192.0.2.2/nqn.2026-01.com.example:b"], "logical_block_size": 512}
  },
  "former": [{"file": "/srv/a.raw", "id": "18446744073709551615"}],
  "state_aside": true,
  "open": {
    "id": "7",
    "handover": {"from": {"identity": "a", "run": "1", "token": "4"}, "to": {"identity": "c", "run": "5", "token": "6"}},
    "replaced": "bmV3",
    "from": {"targets": ["nvme+tcp://192.0.2.2/nqn.2026-01.com.example:b"], "logical_block_size": 512},
    "to": {"file": "/srv/c.raw"}
  }
}
