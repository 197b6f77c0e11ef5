package dhchap

import (
	"crypto/hmac"
	"encoding/base64"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"strings"
)

// Secret is one side's key. It cannot be printed, logged or marshaled.
type Secret struct {
	// key returns the key for the side with the given NQN. A closure keeps the
	// bytes from reflection, which reaches unexported fields.
	key func(nqn string) []byte
}

// Format prints a placeholder, whatever the verb.
func (Secret) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, "DHHC-1:(hidden)") }

const secretCure = "make one with `nvme gen-dhchap-key`, or copy the target's again"

// ParseSecret reads a secret as nvme-cli writes it: DHHC-1:hh:base64:. Its errors
// never quote the text.
func ParseSecret(text string) (Secret, error) {
	// Mail and terminals wrap long keys, and no part of one holds a space.
	text = strings.Join(strings.Fields(strings.TrimPrefix(text, "\ufeff")), "")
	text = strings.Trim(text, `"'`)
	id, key, err := decodeSecret(text)
	if err != nil {
		return Secret{}, fmt.Errorf("%w; %s", err, secretCure)
	}
	return Secret{key: func(nqn string) []byte {
		if id == 0 {
			return key
		}
		mac := hmac.New(hashes[id], key)
		mac.Write([]byte(nqn + "NVMe-over-Fabrics"))
		return mac.Sum(nil)
	}}, nil
}

func decodeSecret(text string) (hashID uint8, key []byte, err error) {
	fields := strings.Split(strings.TrimSuffix(text, ":"), ":")
	switch {
	case text == "":
		return 0, nil, errors.New("the secret is empty")
	case strings.EqualFold(fields[0], "NVMeTLSkey-1"):
		return 0, nil, errors.New("this is a TLS key, not a DH-HMAC-CHAP secret")
	case strings.Count(strings.ToUpper(text), "DHHC-1:") > 1:
		return 0, nil, errors.New("there is more than one secret, and each needs a file of its own")
	case len(fields) != 3 || !strings.EqualFold(fields[0], "DHHC-1"):
		return 0, nil, errors.New("the secret is not in the DHHC-1:hh:base64: format")
	case len(fields[1]) != 2 || fields[1] < "00" || fields[1] > "03":
		return 0, nil, errors.New("the secret's hash field is not 00, 01, 02 or 03")
	}
	raw, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(fields[2], "="))
	if err != nil {
		return 0, nil, errors.New("the secret's key is not valid base64")
	}
	size := len(raw) - crc32.Size
	if size != 32 && size != 48 && size != 64 {
		return 0, nil, fmt.Errorf("the secret's key has %d bytes instead of 32, 48 or 64", max(size, 0))
	}
	if crc32.ChecksumIEEE(raw[:size]) != le.Uint32(raw[size:]) {
		return 0, nil, errors.New("the secret's checksum is wrong, so it was damaged or mistyped")
	}
	return fields[1][1] - '0', raw[:size], nil
}
