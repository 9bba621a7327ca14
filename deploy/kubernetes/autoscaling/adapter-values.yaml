# Values for the Helm chart prometheus-community/prometheus-adapter. They give the autoscalers their metric.
rules:
  external:
    - seriesQuery: 'splitserve:nodes_wanted{namespace!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
      name:
        matches: "^splitserve:nodes_wanted$"
        as: splitserve_nodes_wanted
      # An autoscaler adds up the series that it gets, and a replaced coordinator may leave a second one.
      metricsQuery: max by (role) (max_over_time(<<.Series>>{<<.LabelMatchers>>}[5m]))
