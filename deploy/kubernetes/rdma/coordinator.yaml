apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitserve-coordinator
spec:
  template:
    spec:
      containers:
        - name: coordinator
          env:
            - {name: TRANSPORT, value: ucx}
