;; Every lease lasts 2 s, whatever the client asks, and no hold lasts more than 10 s in all.
;; The server loads this text as it is.
(module
  (memory (export "memory") 1)
  (func (export "fencepost_abi_1") (result i32)
    (i32.const 0)) ;; The frame is at address 0.
  (func (export "on_acquire") (result i64)
    (i32.store (i32.const 72) (i32.const 10000)) ;; hold_max_ms
    (i64.const 2000))
  (func (export "on_renew") (result i64)
    (i64.const 2000)))
