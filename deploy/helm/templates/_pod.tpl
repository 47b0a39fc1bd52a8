{{/* A pod's template. It takes the root's values, and `part`, `args`, `env` and `resources`. */}}
{{- define "stoker.pod" -}}
metadata:
  labels:
    {{- include "stoker.labels" . | nindent 4 }}
  annotations:
    checksum/settings: {{ cat (include "stoker.settings" .) (include "stoker.routerSettings" .) | sha256sum | quote }}
spec:
  # A Service called stoker would otherwise set STOKER_PORT.
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- with .Values.serviceAccountName }}
  serviceAccountName: {{ . | quote }}
  {{- end }}
  terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  nodeSelector: {{ toJson .Values.nodeSelector }}
  tolerations: {{ toJson .Values.tolerations }}
  containers:
    - name: stoker
      image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
      args: {{ toJson .args }}
      env: {{ .env | default list | toJson }}
      {{- with .Values.secrets.environment }}
      envFrom:
        - secretRef: {name: {{ . | quote }}}
      {{- end }}
      ports:
        - {name: http, containerPort: 8000}
        - {name: grpc, containerPort: 8001}
        - {name: metrics, containerPort: 8002}
      {{- if ne (.part | default "") "followers" }}
      # On the metrics port, which has no TLS.
      startupProbe:
        httpGet: {path: /health, port: metrics}
        periodSeconds: 5
        failureThreshold: {{ div .Values.startupSeconds 5 | max 1 }}
      readinessProbe:
        httpGet: {path: /health, port: metrics}
        periodSeconds: 5
        timeoutSeconds: 3
      livenessProbe:
        httpGet: {path: /health/live, port: metrics}
        timeoutSeconds: 5
      {{- end }}
      lifecycle:
        # SIGTERM closes the port, so the Service must first stop sending to it. Followers wait too.
        preStop:
          exec: {command: [sleep, "10"]}
      resources: {{ toJson .resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: settings, mountPath: /etc/stoker/settings}
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        {{- range $name := list "tenants" "tls" }}{{ if get $.Values.secrets $name }}
        - {name: {{ $name }}, mountPath: /etc/stoker/{{ $name }}, readOnly: true}
        {{- end }}{{ end }}
  volumes:
    - name: settings
      configMap: {name: {{ .Release.Name | quote }}}
    - name: cache
      {{- with .Values.cacheClaim }}
      persistentVolumeClaim: {claimName: {{ . | quote }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: tmp
      emptyDir: {}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory | quote }}}
    {{- range $name := list "tenants" "tls" }}{{ with get $.Values.secrets $name }}
    - name: {{ $name }}
      secret: {secretName: {{ . | quote }}}
    {{- end }}{{ end }}
{{- end }}
