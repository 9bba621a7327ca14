apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitserve-decode
  labels:
    app.kubernetes.io/name: splitserve
    app.kubernetes.io/component: node
spec:
  # There is no `replicas`, so that applying this again does not undo a scaling. It starts at 1.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # a draining node needs somewhere to send its sequences
  minReadySeconds: 15 # a new member still has its links to test
  progressDeadlineSeconds: 2400
  selector:
    matchLabels:
      app.kubernetes.io/name: splitserve
      app.kubernetes.io/component: node
      splitserve/role: decode
  template:
    metadata:
      labels:
        app.kubernetes.io/name: splitserve
        app.kubernetes.io/component: node
        splitserve/role: decode
    spec:
      # SIGTERM drains a node, so there is no preStop hook.
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false # or each Service would add SPLITSERVE_* variables
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001 # the Secret's files belong to root, and are read through this group
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {splitserve/role: decode}
      containers:
        - name: node
          image: splitserve-node
          args:
            - node
            - --role=decode
            - --node-id=$(POD_NAME)
            - --coordinator=splitserve-control:8100
            - --cluster-key-file=/etc/splitserve/key/cluster.key
            - --kv-host=$(POD_IP)
            - --kv-port=8200 # and the ports above it: two for each rank
            - --probe-host=$(POD_IP)
            - --probe-port=8001
            - --threads=$(CPUS)
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: CPUS
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: splitserve, key: hf-token, optional: true}}
          ports:
            - {name: probes, containerPort: 8001}
            - {name: kv, containerPort: 8200}
          startupProbe: # 30 minutes, to download and load the model
            httpGet: {path: /startup, port: probes}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
            terminationGracePeriodSeconds: 5 # a wedged node cannot drain
          resources: # the KV pool is sized within the memory limit
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /etc/splitserve/key, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: key
          secret:
            secretName: splitserve
            defaultMode: 288 # 0440
            items: [{key: cluster-key, path: cluster.key}]
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
