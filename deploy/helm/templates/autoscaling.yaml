{{- with .Values.autoscaling }}{{ if .enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "stoker.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name | quote }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  triggers:
    {{- range $state, $target := dict "waiting" .queuedPerReplica "running" .runningPerReplica }}
    - type: prometheus
      metadata:
        serverAddress: {{ $.Values.autoscaling.prometheusUrl | quote }}
        query: 'sum(vllm:num_requests_{{ $state }}{namespace="{{ $.Release.Namespace }}",pod=~"{{ $.Release.Name }}-[^-]+-[^-]+"})'
        threshold: {{ $target | quote }}
    {{- end }}
{{- end }}{{ end }}
